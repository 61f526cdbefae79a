"""Time JAX's batched Cholesky factor and inverse, in its quickest batches. Arguments: ANSWER SIZE"""

import json
import sys
import timeit
from pathlib import Path

import jax
import numpy as np

BATCHES = (16, 128, 1024)


@jax.jit
def invert(matrices: jax.Array) -> jax.Array:
    identity = np.broadcast_to(np.eye(matrices.shape[-1]), matrices.shape)
    return jax.scipy.linalg.cho_solve((jax.numpy.linalg.cholesky(matrices), True), identity)


def seconds_each(batch: int, size: int) -> float:
    roots = np.random.default_rng(0).standard_normal((batch, size, size))
    matrices = jax.device_put(roots @ roots.mT + np.eye(size))
    return min(timeit.repeat(lambda: invert(matrices).block_until_ready(), number=1, repeat=10)) / batch


def main(answer: str, size: str) -> None:
    jax.config.update("jax_enable_x64", True)
    Path(answer).write_text(json.dumps({"seconds": min(seconds_each(k, int(size)) for k in BATCHES)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
