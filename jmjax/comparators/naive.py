"""The mixed model that takes no account of why measurements stop."""

from __future__ import annotations

from dataclasses import replace

from jmjax.data.design import Design
from jmjax.data.layout import Layout
from jmjax.spec.model import ModelSpec
from jmjax.spec.readings import items, read_by


def needed_by(spec: ModelSpec, name: str) -> frozenset[str]:
    """The marker, what it reads, and the items of any trait among those."""
    found, waiting = set[str](), {name}
    while waiting:
        found.add(part := waiting.pop())
        if part in spec.traits:
            waiting |= {item for item in items(part, spec.markers) if not spec.markers[item].misses}
        else:
            marker = spec.markers[part]
            waiting |= {spec.owner(call.arguments[0].name) for call in read_by(marker)}
            waiting |= {other for other, own in spec.markers.items() if own.column == marker.misses}
        waiting -= found
    return frozenset(found)


def markers_alone(design: Design, parts: frozenset[str]) -> Design:
    """The same knots and categories, with no other marker or trait, no event and no prior."""
    whole, layout = design.spec, design.single.layout
    spec = replace(
        whole,
        markers={name: marker for name, marker in whole.markers.items() if name in parts},
        traits={name: trait for name, trait in whole.traits.items() if name in parts},
        events={},
        covariance="diagonal" if whole.covariance == "diagonal" else "full",
        rank=None,
        priors=None,
        residual_correlation=False,
        latent=None,
    )
    markers = tuple(replace(marker, partners=()) for marker in layout.markers if marker.name in parts)
    alone = Layout(spec, markers, (), tuple(trait for trait in layout.traits if trait.name in parts))
    compared = {name: levels for name, levels in design.compared.items() if name in spec.columns}
    changing = design.changing & spec.columns
    return replace(design, layout=alone, changing=changing, compared=compared, membership=None)
