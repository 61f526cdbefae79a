"""Compiling a function to a few pieces of machine code on a CPU.

XLA otherwise schedules each of a kernel's hundreds of short loops by itself, on threads of its own, which
takes as long as running them. It joins them only in tiny loops, by an attribute that is set here instead.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

# These are calls into XLA's runtime, which such code cannot make.
NEED_RUNTIME = ["custom_call", "sort", "fft", "cholesky", "triangular_solve", "optimization_barrier"]
NEED_RUNTIME += ["scatter"] * (jax.__version_info__[:2] == (0, 11))
# A matrix product with more multiplications than this is quicker in the runtime's library.
LARGEST_PRODUCT = 2**16
NAME, CONSTANT = "one_piece", "stablehlo.constant"


def in_one_piece(function: Callable[..., Any]) -> Any:
    """The same function, which `executable` keeps together, and apart from its surroundings, if it can."""

    def one_piece(*arguments: Any) -> Any:
        return function(*arguments)

    return jax.jit(one_piece)


def mark_pieces(module: Any) -> None:
    """Move those functions' operations, in a StableHLO module, into calls that have the attribute.

    A loop that is itself in one piece cuts its callers in two, and the body of any loop around it. Pieces
    compile side by side, and a large one takes far longer than its parts.
    """
    functions = {op.name.value: op for op in module.body if op.operation.name == "func.func"}
    bodies = {name: list(_within(function)) for name, function in functions.items()}

    @functools.cache
    def is_plain(name: str) -> bool:
        return all(
            is_plain(op.callee.value) if op.name == "func.call" else _is_plain(op) for op in bodies[name]
        )

    @functools.cache
    def has_cut(name: str) -> bool:
        is_loop = name.startswith(NAME) and any(op.name == "stablehlo.while" for op in bodies[name])
        return is_loop or any(has_cut(op.callee.value) for op in bodies[name] if op.name == "func.call")

    def cuts(operation: Any) -> bool:
        calls = (op for op in (operation, *_within(operation)) if op.name == "func.call")
        return any(has_cut(op.callee.value) for op in calls)

    def gather(block: Any) -> None:
        operations = [op for op in block if op.name not in ("func.return", "stablehlo.return", CONSTANT)]
        for cut, run in itertools.groupby(operations, cuts):
            if not cut:
                runs.append(list(run))
            for op in run if cut else ():
                if op.name == "func.call":
                    enter(op.callee.value)
                elif op.name == "stablehlo.while":
                    gather(op.body.blocks[0])

    @functools.cache
    def enter(name: str) -> None:
        gather(functions[name].entry_block)

    runs: list[list[Any]] = []
    for name in (name for name in functions if name.startswith(NAME) and is_plain(name)):
        enter(name)
    with module.context, ir.Location.unknown():
        for count, run in enumerate(runs):
            _move_to_call(run, f"piece_{count}", module)


def _move_to_call(run: list[Any], name: str, module: Any) -> None:
    """XLA aborts on a piece with an argument that it has optimised away, so all go in one tuple."""
    everything = [op for top in run for op in (top, *_within(top))]
    made, readers = {value for op in everything for value in op.results}, {op.operation for op in everything}
    made |= {
        value for op in everything for region in op.regions for block in region for value in block.arguments
    }
    read = list(dict.fromkeys(value for op in everything for value in op.operands if value not in made))
    inputs = [value for value in read if getattr(value.owner, "name", "") != CONSTANT]
    outputs = [
        v for op in run for v in op.results if any(use.owner.operation not in readers for use in v.uses)
    ]
    if not (any(map(_size, inputs)) and any(map(_size, outputs))):
        return
    with ir.InsertionPoint(run[0]):
        packed = stablehlo.tuple(inputs)
        call = func.CallOp([value.type for value in outputs], name, [packed])
    marks: Any = {"xla_cpu_small_call": ir.StringAttr.get("true"), "inlineable": ir.StringAttr.get("false")}
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(marks)
    for old, new in zip(outputs, call.results, strict=True):
        for use in [use for use in old.uses if use.owner.operation not in readers]:
            use.owner.operands[use.operand_number] = new

    signature = [packed.type], [value.type for value in outputs]
    define: Any = func.FuncOp
    body = define(name, signature, visibility="private", ip=ir.InsertionPoint(module.body)).add_entry_block()
    with ir.InsertionPoint(body):
        own = {value: stablehlo.get_tuple_element(body.arguments[0], k) for k, value in enumerate(inputs)}
        own |= {value: value.owner.clone().result for value in read if value not in own}
        end = func.ReturnOp(outputs)
    for operation in run:
        operation.move_before(end)
    for operation in everything:
        for position, value in enumerate(operation.operands):
            if value in own:
                operation.operands[position] = own[value]


def _size(value: Any) -> int:
    return math.prod(value.type.shape)


def _within(operation: Any) -> Iterator[Any]:
    for inner in (op for region in operation.regions for block in region for op in block):
        yield inner
        yield from _within(inner)


def _is_plain(operation: Any) -> bool:
    name = operation.name.removeprefix("stablehlo.")
    if name == "dot_general":
        return math.prod(map(_size, (*operation.operands, operation.result))) <= LARGEST_PRODUCT**2
    return name not in NEED_RUNTIME
