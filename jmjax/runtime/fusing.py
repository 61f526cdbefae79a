"""Compiling a function to one piece of machine code on a CPU.

XLA otherwise schedules each of a kernel's hundreds of short loops by itself, on threads of its own, which
takes as long as running them. It joins them only in tiny loops, by an attribute that is set here instead.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

# These are calls into XLA's runtime, which such code cannot make.
NEED_RUNTIME = ("custom_call", "sort", "fft", "cholesky", "triangular_solve", "optimization_barrier")
# A matrix product with more multiplications than this is quicker in the runtime's library.
LARGEST_PRODUCT = 2**16


def in_one_piece(function: Callable[..., Any]) -> Any:
    """The same function, which `executable` keeps together, and apart from its surroundings, if it can."""

    def one_piece(*arguments: Any) -> Any:
        return function(*arguments)

    return jax.jit(one_piece)


def mark_pieces(module: Any) -> None:
    """Set the attribute on those calls in a StableHLO module."""
    functions = {function.name.value: function for function in module.body}
    bodies = {name: list(_within(function)) for name, function in functions.items()}

    @functools.cache
    def is_plain(name: str) -> bool:
        return all(
            is_plain(op.callee.value) if op.name == "func.call" else _is_plain(op) for op in bodies[name]
        )

    calls = [op for body in bodies.values() for op in body if op.name == "func.call"]
    calls = [
        call for call in calls if call.callee.value.startswith("one_piece") and is_plain(call.callee.value)
    ]
    calls = [call for call in calls if any(map(_size, call.operands)) and any(map(_size, call.results))]
    with module.context, ir.Location.unknown():
        marks: dict[str, Any] = {
            "xla_cpu_small_call": ir.StringAttr.get("true"),
            "inlineable": ir.StringAttr.get("false"),
        }
        for name in {call.callee.value for call in calls}:
            _take_tuple(functions[name])
        for call in calls:
            with ir.InsertionPoint(call):
                marked = func.CallOp(
                    [r.type for r in call.results], call.callee, [stablehlo.tuple(call.operands)]
                )
            marked.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(marks)
            for old, new in zip(call.results, marked.results, strict=True):
                old.replace_all_uses_with(new)
            call.erase()


def _take_tuple(function: Any) -> None:
    """XLA aborts on a piece with an argument that it has optimised away. One tuple is always in use."""
    block, count = function.entry_block, len(function.arguments)
    whole = block.add_argument(ir.TupleType.get_tuple(function.type.inputs), function.location)
    with ir.InsertionPoint.at_block_begin(block):
        for position in range(count):
            block.arguments[0].replace_all_uses_with(stablehlo.get_tuple_element(whole, position))
            block.erase_argument(0)
    function.function_type = ir.TypeAttr.get(ir.FunctionType.get([whole.type], function.type.results))
    if "arg_attrs" in function.attributes:
        del function.attributes["arg_attrs"]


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
