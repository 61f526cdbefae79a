"""Names for a user's own code. Models and saved fits hold the name, and never the code."""

from __future__ import annotations

from typing import Any

from jmjax.errors import ModelError
from jmjax.kernels.families import FAMILIES, Family
from jmjax.kernels.links import LINKS
from jmjax.kernels.nonlinear.shapes import SHAPES
from jmjax.spec.expressions import FUNCTIONS, RESPONSES
from jmjax.spec.parts import check_choice

# A study's workers get a copy.
REGISTERED: dict[str, Any] = {}
# Follows the message for an unknown name.
ADVICE = " If it is your own, call jm.register({name!r}, ...) before making the model or loading the fit."


def register(name: str, value: Any) -> None:
    """Name a `Family`, or a JAX function for a marker's curve. A second call replaces the first."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ModelError(
            f"jm.register takes a name of letters, digits and _, then its meaning; got {name!r}."
        )
    if name in (*SHAPES, *FUNCTIONS, *RESPONSES, *FAMILIES):
        raise ModelError(f"{name!r} is one of jmjax's own names. Choose another.")
    if isinstance(value, type) and issubclass(value, Family):
        value = value()
    if isinstance(value, Family):
        _check_family(name, value)
    elif not callable(value):
        raise ModelError(f"jm.register({name!r}, ...) takes a jm.Family or a function; got {value!r}.")
    REGISTERED[name] = value


def families() -> dict[str, Family]:
    return FAMILIES | {name: value for name, value in REGISTERED.items() if isinstance(value, Family)}


def _check_family(name: str, family: Family) -> None:
    kind = type(family)
    if not getattr(family, "parameters", None) or (kind.distribution, kind.log_kernel) == (
        Family.distribution,
        Family.log_kernel,
    ):
        raise ModelError(
            f"The family {name!r} needs parameters, such as {{'mean': 'log'}}, and a distribution()."
        )
    for parameter, role in family.roles.items():
        check_choice(f"link of {parameter!r} in the family {name!r}:", role.link, LINKS)
        if role.is_scale and role.link != "log":
            raise ModelError(f"In the family {name!r}, {parameter!r} is a scale, so its link must be 'log'.")
