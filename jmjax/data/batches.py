"""Subjects in fixed-size, padded batches, so that memory is bounded and the next cohort needs no compiling.

A late entrant appears twice: as themselves, and with weight -1 as someone with no visits who is
censored at entry. That second integral is the divisor of delayed entry.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.blocks import in_blocks, lexsort
from jmjax.data.design import Dataset
from jmjax.data.ragged import pad
from jmjax.data.recurrences import Apart
from jmjax.data.risk_rows import RiskRows
from jmjax.data.series import series_data
from jmjax.data.stacks import exact_data, numerical_data
from jmjax.kernels.arrays import Array
from jmjax.kernels.families.censored import Censored
from jmjax.kernels.hazards import EventData
from jmjax.kernels.joint import Batch, UnseenData
from jmjax.runtime import collectives, pooled
from jmjax.runtime.devices import WORKING_SHARE, accelerated, placement
from jmjax.runtime.memory import FEWER_SUBJECTS, require
from jmjax.spec.processes import timed_between_checks

FEW_SUBJECTS = 64
FEW_EFFECTS = 5
# float32 counts no higher. Lanes this far apart share their sampling's randomness.
SERIALS = 2**24
# Where the usual subjects already need this share of the room that the others do, one class serves all.
ALIKE = 0.8
# Compiling another shape takes about as long as a fit spends on this many rows of padding.
SHAPE_COST, ACCELERATED_COST = 300_000, 100
# A start-stop row has all its time nodes, under a rule over effects that frailties make large.
ROW_AT_RISK = 10
# So many lanes pay for shapes that fit them, and not just cohorts like theirs.
SNUG_FROM = 10_000
# A lane's gradient works on about this many square matrices, and for each row this many numbers and loadings.
SQUARES, ROW_NUMBERS, ROW_LOADINGS = 12, 384, 24
# Past `WIDEST` lanes, an accelerator is no busier.
NARROWEST, FINELY_FROM, WIDEST = 64, 2**14, 2**18
# The host holds such a batch's results on each of its cores.
WIDEST_PASSING = 2**13
LANES_AT_ONCE = 4096
CENSORED_ROOM = 4
# In all of a chunk's alternatives. A gradient keeps some kilobytes for each.
MOST_UNSEEN_PIECES = 2**16
# So many numbers of a hidden path's take about as much as one such piece.
MASS_IN_PIECE = 2


@dataclass(frozen=True)
class Chunk:
    batch: Batch
    subject: Int[Array, " lane"]
    # 1 for a subject, -1 for the divisor of their delayed entry, 0 for padding.
    sign: Float[Array, " lane"]

    @property
    def shape(self) -> str:
        """Chunks of one shape share a compiled kernel."""
        return str([leaf.shape for leaf in jax.tree.leaves(self.batch)])

    @staticmethod
    def stacks(
        chunks: list["Chunk"],
    ) -> list[tuple[Batch, Int[Array, "chunk lane"], Float[Array, "chunk lane"]]]:
        """The fields of the chunks of each shape, stacked, for a loop inside one compiled function."""
        by_shape: dict[str, list[tuple[Batch, Array, Array]]] = {}
        for chunk in chunks:
            by_shape.setdefault(chunk.shape, []).append((chunk.batch, chunk.subject, chunk.sign))
        return [jax.tree.map(lambda *leaves: np.stack(leaves), *same) for same in by_shape.values()]


def make_chunks(
    dataset: Dataset,
    among: Int[Array, " chosen"] | None = None,
    snug: bool = False,
    widest: int | None = None,
) -> list[Chunk]:
    """Of all subjects, or those `among`. `snug` chunks have less padding, but suit one cohort size only.

    On a CPU, `widest` takes the place of the width that keeps a chunk in cache.
    """
    everyone = np.arange(len(dataset.cohort.ids))
    late = np.any([np.zeros(len(everyone)), *(r.before_entry[everyone] for r in dataset.laid_out)], 0)
    subject, apart = np.concatenate([everyone, everyone[late]]), Apart.of(dataset)
    dataset = apart.dataset
    own = np.arange(len(subject)) < len(everyone)
    rows = rows_needed(dataset, subject, own)
    shapes, is_large = _shapes(rows, dataset), len(subject) >= SNUG_FROM
    if among is not None:
        # They keep the shapes that they have among everyone, which are then compiled only once.
        chosen = np.isin(subject, among, kind="table")
        subject, own = subject[chosen], own[chosen]
        shapes = [(level, mine[chosen], sizes) for level, mine, sizes in shapes]
    effects, has_visits = len(dataset.design.layout.effects), bool(dataset.stacks.numerical)
    keys = [key[subject] for key in _sort_keys(dataset, has_visits)]
    order = lexsort([*keys, own])
    serial = np.empty(len(order))
    serial[order] = np.arange(len(order))
    if collectives.is_shared():
        serial[:] = pooled.places(np.array(keys), first=~own)

    chunks, widest = [], widest or batch_width(effects)
    if has_visits and effects > FEW_EFFECTS:
        # Each visit of a numerical marker has a loading on every effect.
        widest = min(widest, max(batch_width(1), widest) // 2)
    for level, mine, sizes in (shape for shape in shapes if shape[1].any()):
        members = order[mine[order]]
        if apart.chosen:
            sizes = apart.shared(sizes)
        elif not (snug or is_large or dataset.hidden):
            sizes = _roomier(sizes, dataset, 4 if level else 2)
        # Alternatives multiply a lane's rows, and a batch should stay in cache.
        width = max(widest >> 2 * (level + bool(dataset.unseen)), 4)
        pieces = int(_in_all(np.array(sizes), dataset).sum()) * bool(dataset.unseen)
        if dataset.hidden:
            pieces = dataset.hidden.work(_cells(sizes, dataset)) // MASS_IN_PIECE
        while width > 2 and width * pieces > MOST_UNSEEN_PIECES:
            width //= 2
        if accelerated():
            width = device_width(
                effects, len(members), max(sum(sizes) * _alternatives(sizes, dataset), pieces)
            )
        if snug:
            width = min(width, 8 * -(-len(members) // (8 * -(-len(members) // width))))
        lanes = np.pad(members, (0, -len(members) % width), mode="edge")
        sign = np.where(own[lanes], 1.0, -1.0) * (np.arange(len(lanes)) < len(members))
        chunks += _cut(dataset, subject[lanes], own[lanes], sign, serial[lanes], sizes, width)
    return [replace(chunk, batch=apart.paired(chunk.batch)) for chunk in chunks] if apart.chosen else chunks


def _shapes(
    rows: Int[Array, "part lane"], dataset: Dataset
) -> list[tuple[int, Bool[Array, " lane"], list[int]]]:
    """For each shape of chunk: its size class, its lanes, and its room for rows."""
    work, found = _in_all(rows, dataset).sum(0), []
    # Alternatives differ too much in number for any to be usual, so padding alone decides their shapes.
    size_class = 0 * work if dataset.unseen else size_classes(rows, dataset)
    waiting = [(level, size_class == level) for level in np.unique(size_class).tolist()]
    while waiting:
        level, mine = waiting.pop(0)
        padding, most = _most_padding_spared(rows[:, mine], dataset)
        if padding > SHAPE_COST * (ACCELERATED_COST if accelerated() else 1):
            waiting[:0] = [(level, mine & (work <= most)), (level, mine & (work > most))]
        else:
            found.append((level, mine, _room(rows[:, mine].max(1), dataset).tolist()))
    return found


def _most_padding_spared(rows: Int[Array, "part lane"], dataset: Dataset) -> tuple[int, int]:
    """By a shape of their own for the lanes with the fewest rows, and how many rows those have at most."""
    work, costs = _in_all(rows, dataset).sum(0), np.ones(len(rows))
    if not dataset.unseen and any(risk.design.spec.has_rows for risk in dataset.events):
        costs[-len(dataset.events) :] = ROW_AT_RISK
    if len(work) * (costs @ _in_all(rows.max(1), dataset)) <= SHAPE_COST:
        return 0, 0
    counts, longest = np.bincount(work), np.zeros((len(rows), work.max() + 1), int)
    for own, needed in zip(longest, rows, strict=True):
        np.maximum.at(own, work, needed)
    present = np.flatnonzero(counts)
    room = costs @ _in_all(_room(np.maximum.accumulate(longest[:, present], 1), dataset), dataset)
    spared = counts[present].cumsum() * (room[-1] - room)
    return spared.max(), present[spared.argmax()]


def _room(rows: Int[Array, "part *shape"], dataset: Dataset) -> Int[Array, "part *shape"]:
    rounded = np.vectorize(round_up, [int])
    room, k = rounded(rows), -len(dataset.events) - 1
    if dataset.unseen:
        # Beside a round number of nodes, there is often the alternative that nothing happened.
        room[k] = np.minimum(room[k], rounded(rows[k] - 1) + 1)
    return room


def _alternatives(sizes: list[int], dataset: Dataset) -> int:
    return sizes[-len(dataset.events) - 1] if dataset.unseen else 1


def _in_all(rows: Int[Array, "part *lane"], dataset: Dataset) -> Int[Array, "part *lane"]:
    """With the pieces that vary counted once for each alternative."""
    first = -len(dataset.events)
    return np.concatenate([rows[:first], rows[first:] * rows[first - 1]]) if dataset.unseen else rows


def _cells(sizes: list[int], dataset: Dataset) -> int:
    """The room that the events of a hidden path share."""
    assert dataset.hidden
    return max(2, *(sizes[index - len(dataset.events)] for index in dataset.hidden.events))


def _cut(
    dataset: Dataset, who: Array, own: Array, sign: Array, serial: Array, sizes: list[int], width: int
) -> list[Chunk]:
    """Gathered in blocks of many narrow chunks, or of part of a wide one, which the cores share."""

    def gather(lanes: slice) -> Batch:
        return replace(gather_batch(dataset, who[lanes], own[lanes], sizes), serial=serial[lanes] % SERIALS)

    size = max(LANES_AT_ONCE // max(sum(sizes) // 16, 1), 4)
    leaves, structure = jax.tree.flatten(gather(slice(0, size)))
    if len(who) > size:
        # They are held twice, until they have been packed.
        need = 2 * len(who) * sum(leaf[..., 0].nbytes for leaf in leaves)
        require(need, f"Laying out {len(who):,} subjects' data", FEWER_SUBJECTS)
        leaves = [np.empty((*leaf.shape[:-1], len(who)), leaf.dtype) for leaf in leaves]

        def fill(lanes: slice) -> None:
            for leaf, values in zip(leaves, jax.tree.leaves(gather(lanes)), strict=True):
                leaf[..., lanes] = values

        in_blocks(fill, len(who), size)
    parts = (slice(k, k + width) for k in range(0, len(who), width))
    return [
        Chunk(jax.tree.unflatten(structure, [leaf[..., p] for leaf in leaves]), who[p], sign[p])
        for p in parts
    ]


def _sort_keys(dataset: Dataset, thorough: bool) -> list[Float[Array, " subject"]]:
    """An order that depends on the data alone keeps results the same under any ids or row order.

    Discrete responses often tie, so a `thorough` order falls back on the covariates.
    """
    keys = []
    for marker in dataset.markers if thorough else ():
        for fixed, *_ in marker.columns:
            keys += [*marker.groups.sum(fixed), *marker.groups.sum(fixed * marker.response)]
    if thorough and not dataset.fineness:
        keys += [row for risk in dataset.events for row in risk.final_multipliers]
    keys += [marker.groups.sum(marker.response) for marker in dataset.markers]
    return keys + [outcome.stop for outcome in dataset.follow_up.outcomes.values()]


def _roomier(sizes: list[int], dataset: Dataset, base: int) -> list[int]:
    """The longest run of rows differs much between like cohorts, so events with tables get one round size."""
    events = [k - len(dataset.events) for k, risk in enumerate(dataset.events) if risk.design.spec.has_rows]
    if timed_between_checks(dataset.design.spec.events):
        # Each block of sampled times is such a cohort, in its common pieces too.
        count, base, sizes = len(dataset.events), 2, list(sizes)
        events, common = [k for k in range(-count, 0) if sizes[k] > 1], slice(-2 * count - 1, -count - 1)
        sizes[common] = [max(size, 4) for size in sizes[common]]
    room = 2 * base ** int(np.ceil(np.log(max([2, *(sizes[k] for k in events)]) / 2) / np.log(base) - 1e-9))
    sizes = [room if k - len(sizes) in events else size for k, size in enumerate(sizes)]
    # So does the most censored values that one subject has.
    for k, (marker, *_) in enumerate(
        () if dataset.switches else dataset.stacks.numerical, len(dataset.series)
    ):
        if isinstance(marker.design.family, Censored):
            sizes[k] = max(sizes[k], CENSORED_ROOM)
    return sizes


def rows_needed(
    dataset: Dataset, subject: Int[Array, " lane"], own: Bool[Array, " lane"]
) -> Int[Array, "part lane"]:
    """Visits for each stack of filtered markers and of numerical ones, then pieces of time for each event.

    With unseen times those are the common pieces; then come the alternatives, and the pieces that vary.
    With latent states, the pieces of their timeline, or its cells, stand for the numerical markers' too.
    """
    stacks: list[Any] = [*dataset.series, *([] if dataset.switches else dataset.stacks.numerical)]
    needs = [np.max([each.groups.count for each in stack], 0)[subject] * own for stack in stacks]
    if dataset.switches:
        needs += [dataset.timeline.needed(subject, own) * (1 + bool(dataset.hidden))] * max(
            len(dataset.events), 1
        )
    elif not (unseen := dataset.unseen):
        needs += [np.where(own, r.groups.count[subject], r.before_entry[subject]) for r in dataset.laid_out]
    else:
        first, (common, varying) = unseen.groups.first, unseen.split

        def pieces(risk: RiskRows) -> Array:
            every, early = (np.maximum.reduceat(n, first) for n in (risk.groups.count, risk.before_entry))
            return np.where(own, every[subject], early[subject])

        count = np.where(own | dataset.follow_up.prevalent[subject], unseen.groups.count[subject], 1)
        needs += [*map(pieces, common), count, *map(pieces, varying)]
    return np.array(needs, int).reshape(len(needs), len(subject))


def size_classes(rows: Int[Array, "part lane"], dataset: Dataset) -> Int[Array, " lane"]:
    """A few subjects with very many rows get batches of their own, instead of padding everyone."""
    work = _in_all(rows, dataset).sum(0)
    # Rows at risk have a long tail, and each is a piece with all its time nodes.
    usual = 8 if any(risk.design.spec.has_rows for risk in dataset.events) else 32
    usual *= max(len(dataset.stacks.numerical), 1)
    level = np.ceil(np.log(np.maximum(work / max(usual, 2 * np.median(work)), 1)) / np.log(4)).astype(int)
    # Each class is compiled, which for a handful of subjects takes longer than padding them would.
    below = level.max() - 1
    if below == 0 and sum(map(round_up, rows[:, level == 0].max(1))) >= ALIKE * rows.max(1).sum():
        return 0 * level
    return np.minimum(level, below) if below > 0 and 0 < (level == below).sum() <= FEW_SUBJECTS else level


def gather_batch(
    dataset: Dataset, who: Int[Array, " lane"], own: Bool[Array, " lane"], sizes: list[int]
) -> Batch:
    """`sizes` is the room for each part of `rows_needed`."""
    design, (gaussian, families) = dataset.design, dataset.stacks
    series = tuple(
        series_data(form, who, own, size) for form, size in zip(dataset.series, sizes, strict=False)
    )
    sizes = sizes[len(series) :]
    if dataset.switches:
        return replace(_on_timeline(dataset, who, own, sizes), series=series)
    risks, rows, room, alternatives, hidden = dataset.laid_out, who, sizes[len(families) :], None, None
    if unseen := dataset.unseen:
        (risks, varying), rows, count = unseen.split, unseen.groups.first[who], len(dataset.events)
        summed = own | dataset.follow_up.prevalent[who]
        each, real = pad(rows, np.where(summed, unseen.groups.count[who], 1), room[count])
        data = tuple(event_data(r, each, own, size) for r, size in zip(varying, room[-count:], strict=True))
        alternatives = UnseenData(
            np.where(real, unseen.log_weights[each] * summed, -np.inf),
            jax.tree.map(lambda leaf: np.ascontiguousarray(np.moveaxis(leaf, -2, 0)), data),
        )
    if dataset.hidden:
        room = [_cells(room, dataset) if k in dataset.hidden.events else size for k, size in enumerate(room)]
    events = [event_data(risk, rows, own, size) for risk, size in zip(risks, room, strict=False)]
    if dataset.hidden:
        hidden, events = dataset.hidden.gather(who, own, _cells(room, dataset), events)
    return Batch(
        exact_data(gaussian, who, own) if gaussian else None,
        tuple(numerical_data(m, who, own, size) for m, size in zip(families, sizes, strict=False)),
        tuple(events),
        np.zeros((len(design.layout.effects) + design.spec.classes * bool(design.membership), len(who))),
        alternatives,
        series,
        centres=known[0].take(known[1][who]) if (known := dataset.known_centres) else None,
        membership=design.membership and dataset.membership[:, who],
        hidden=hidden,
    )


def _on_timeline(
    dataset: Dataset, who: Int[Array, " lane"], own: Bool[Array, " lane"], sizes: list[int]
) -> Batch:
    (gaussian, families), hidden = dataset.stacks, None
    if dataset.hidden:
        cells = _cells(sizes, dataset)
        lanes = dataset.timeline.lanes(who, own, cells // 2)
        events = [event_data(risk, who, own, cells) for risk in dataset.laid_out]
        hidden, events = dataset.hidden.gather(who, own, cells, events)
    else:
        lanes = dataset.timeline.lanes(who, own, min(sizes))
        events = [*map(lanes.event, dataset.events)]
    return Batch(
        exact_data(gaussian, who, own) if gaussian else None,
        tuple(numerical_data(markers, who, own, 0, lanes.visits) for markers in families),
        tuple(events),
        np.zeros((len(dataset.design.layout.effects), len(who))),
        membership=dataset.membership[:, who],
        timeline=lanes.bounds,
        hidden=hidden,
    )


def batch_width(effects: int) -> int:
    """On a CPU, as many subjects as keep a batch's square matrices in cache."""
    return int(np.clip(2 ** np.floor(np.log2(2**16 / max(effects, 1) ** 2)), 16, 128))


def device_width(effects: int, lanes: int, rows: int) -> int:
    """On accelerators, an even share for each, in as few batches as their memory allows."""
    where = placement()
    lane_bytes = 8 * (SQUARES * effects**2 + rows * (ROW_NUMBERS + ROW_LOADINGS * effects) + ROW_NUMBERS)
    most = int(np.clip(WORKING_SHARE * where.memory / lane_bytes, 1, WIDEST))
    share = -(-lanes // len(where.devices))
    if share <= min(most, NARROWEST):
        return min(most, NARROWEST)
    even = -(-share // -(-share // most))
    # A large cohort has no like to share a shape with.
    return min(round_up(even) if even < FINELY_FROM else 1024 * -(-even // 1024), most)


def passing_width(effects: int, lanes: int, rows: int) -> int:
    """For batches that are used once, on any device: one of few widths, since each is compiled."""
    width, most = batch_width(effects), device_width(effects, lanes, rows) if accelerated() else 0
    while 4 * width <= min(most, WIDEST_PASSING):
        width *= 4
    return width


def round_up(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., so that similar cohorts share a compiled shape."""
    step = 2 ** max(int(count - 1).bit_length() - 2, 0) if count > 1 else 1
    return max(-(-int(count) // step) * step, 1)


def event_data(
    risk: RiskRows, who: Int[Array, "*alternative lane"], own: Bool[Array, " lane"], size: int
) -> EventData:
    rows, real = pad(
        risk.groups.first[who], np.where(own, risk.groups.count[who], risk.before_entry[who]), size
    )
    pieces, event = risk.pieces, risk.design.spec
    parts = risk.part_periods
    start, stop = (parts or pieces).bounds[:, rows]
    window = pieces.window[rows] * real * 1.0 if event.is_interval and pieces.window.any() else None
    ends = slice(None) if event.has_rows or event.transition else slice(-1, None)
    return EventData(
        np.stack([np.where(real, start, stop), stop]),
        risk.multiplier_columns(rows if risk.changes.any() else rows[-1:]),
        pieces.event[rows[ends]] * real[ends] * (own | risk.had_before[who]) * 1.0,
        (pieces.at_risk[rows] & ~pieces.window[rows]) * 1.0
        if event.accumulates or window is not None
        else None,
        None if risk.restarts is None else risk.restarts[rows] * 1.0,
        window,
        parts and parts.share[rows],
        risk.checks(rows, real) if event.recurrent and window is not None else None,
    )
