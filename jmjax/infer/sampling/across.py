"""Sums across a job's processes from inside the compiled sampler.

They go through the host, so each process can have chunks of its own shapes, and a lost one hangs nothing.
"""

from __future__ import annotations

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Float, UInt32

from jmjax.errors import JmjaxError
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives


def total(shares: Float[Array, "*any"]) -> Float[Array, "*any"]:
    # As bits, since the thread that calls back may not have float64 switched on.
    bits = jax.lax.bitcast_convert_type(shares, jnp.uint32)
    sums = io_callback(_total, jax.ShapeDtypeStruct(bits.shape, bits.dtype), bits, ordered=True)
    return jax.lax.bitcast_convert_type(sums, shares.dtype)


def _total(bits: UInt32[Array, "*any 2"]) -> UInt32[Array, "*any 2"]:
    """After an error every trajectory diverges at once, and the host's next exchange raises it."""
    shares = np.array(bits).view(float)
    with contextlib.suppress(JmjaxError):
        return collectives.total(shares).view(np.uint32)
    return np.full_like(shares, np.nan).view(np.uint32)
