"""Names for a user's own code. Models and saved fits hold the name, and never the code."""

from typing import Any

from jmjax.errors import ModelError
from jmjax.kernels.nonlinear.shapes import SHAPES
from jmjax.spec.expressions import FUNCTIONS, RESPONSES

# A study's workers get a copy.
REGISTERED: dict[str, Any] = {}
# Follows the message for an unknown name.
ADVICE = " If it is your own, call jm.register({name!r}, ...) before making the model or loading the fit."


def register(name: str, value: Any) -> None:
    """Give a JAX function a name that a marker's curve can call. A second call replaces the first."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ModelError(
            f"jm.register takes a name of letters, digits and _, then its meaning; got {name!r}."
        )
    if name in (*SHAPES, *FUNCTIONS, *RESPONSES):
        raise ModelError(f"{name!r} is one of jmjax's own names. Choose another.")
    if not callable(value):
        raise ModelError(f"jm.register({name!r}, ...) takes a function; got {value!r}.")
    REGISTERED[name] = value
