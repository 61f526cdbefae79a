"""Which process a subject belongs to, and finding one that belongs to two."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, UInt64

from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives


def earlier_copies(keys: UInt64[Array, " subject"]) -> Int[Array, " subject"]:
    """How many equal keys come before each, here or in a process of lower rank."""

    def count(own: UInt64[Array, " key"]) -> Int[Array, " key"]:
        return pd.Series(own).groupby(own, sort=False).cumcount().to_numpy()

    return collectives.ask_owners(_owner(keys), keys, count)


def in_several(names: Array) -> list[str]:
    """Given each process's different ids as text, some that two have."""
    hashed = pd.util.hash_array(names, categorize=False)
    suspects = collectives.joined(hashed[earlier_copies(hashed) > 0][:100])
    # Among a hundred million, two hashes may be equal by chance.
    found = pd.Index(collectives.joined(names[np.isin(hashed, suspects)]))
    return list(found[found.duplicated()].unique())


def loose_ids(ids: pa.Array) -> Array:
    """As text that is the same for a number however it is written, before a table's types are known."""
    text = pc.replace_substring_regex(ids.cast(pa.string()).fill_null(""), r"^[\s+0]+|(\.0*)?\s*$", "")
    return text.to_numpy(zero_copy_only=False)


def is_own(ids: pa.Array) -> Bool[Array, " row"]:
    """Whether a hash of each id gives it to this process."""
    plain = ids.dictionary_decode() if isinstance(ids, pa.DictionaryArray) else ids
    coded = plain.dictionary_encode(null_encoding="encode")
    owner = _owner(pd.util.hash_array(loose_ids(coded.dictionary), categorize=False))
    return (owner == collectives.rank())[coded.indices.to_numpy()]


def _owner(keys: UInt64[Array, " key"]) -> Int[Array, " key"]:
    return (keys % np.uint64(collectives.processes())).astype(int)
