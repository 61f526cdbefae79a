"""What generates a lattice, or Sobol's sequence: Joe and Kuo's numbers, as SciPy ships them."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
import scipy
from jaxtyping import UInt32

from jmjax.kernels.arrays import Array

# Reading it saves the half second that importing `scipy.stats` takes. Its place is not promised.
TABLE = Path(scipy.__file__).parent / "stats" / "_sobol_direction_numbers.npz"
# For each dimension, the step of a rank-1 lattice that is good at every power of two up to 2**19. They come
# from a beam search, bit by bit, for the least error on smooth periodic functions.
LATTICE_STEPS = {2: (1, 79721), 3: (1, 252753, 100983), 4: (1, 28615, 245143, 166207)}


def lattice_directions(dimension: int, bits: int) -> UInt32[Array, "bit u"]:
    """The points whose places are powers of 2, in an order that makes each such run a whole lattice."""
    return (np.array(LATTICE_STEPS[dimension]) << 31 - np.arange(bits)[:, None]).astype(np.uint32)


@functools.cache
def directions(dimension: int, bits: int) -> UInt32[Array, "bit u"]:
    """The points whose places in the sequence are powers of 2, in the order of the Gray code, as SciPy's."""
    try:
        with np.load(TABLE) as table:
            polynomials, first = table["poly"][1:dimension].tolist(), table["vinit"][1:dimension].tolist()
    except (OSError, KeyError):
        from scipy.stats.qmc import Sobol

        sequence = Sobol(dimension, bits=32, scramble=False)
        points = [sequence.reset().fast_forward(2**bit).random()[0] for bit in range(bits)]
        return (np.array(points) * 2**32).astype(np.uint32)
    odd = [[1] * bits, *(_continued(*each, bits) for each in zip(polynomials, first, strict=True))]
    numbers = (np.array(odd[:dimension]).T << 31 - np.arange(bits)[:, None]).astype(np.uint32)
    return np.vstack([numbers[:1], numbers[1:] ^ numbers[:-1]])


def _continued(polynomial: int, first: list[int], count: int) -> list[int]:
    """By the recurrence of a primitive polynomial, whose coefficients are the bits of a number."""
    degree = polynomial.bit_length() - 1
    numbers = first[:degree]
    while len(numbers) < count:
        following = numbers[-degree]
        for back in range(1, degree + 1):
            following ^= (polynomial >> degree - back & 1) * numbers[-back] << back
        numbers.append(following)
    return numbers[:count]
