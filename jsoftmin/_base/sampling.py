"""Pseudo-random choices of instances, which cost far less to compile and run than `jax.random`."""

from typing import Any

import numpy as np


def stratified_sample(number: int, size: int, seed: Any = 0) -> Any:
    """`number` ≤ `size` indices, one from each stretch, so that sorted or periodic data do no harm.

    The seed is 0, or a uint32 that may be traced.
    """
    stretch = np.arange(number, dtype=np.uint32)
    length, longer = divmod(size, number)
    starts = stretch * length + np.minimum(stretch, longer)
    lengths = (length + (stretch < longer)).astype(np.uint32)
    return (starts + scramble(stretch + scramble(seed)) % lengths).astype(np.int32)


def scramble(x: Any) -> Any:
    """Hashes uint32s, with the constants of MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
