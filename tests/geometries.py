"""Cost vectors that stress different parts of the arithmetic."""

import numpy as np


def rows(rng, length, dtype, offset=0.0):
    """One instance of each geometry. Long rows repeat values, which keeps mpmath quick."""

    def draw(values):
        return values[:length] if length <= len(values) else rng.choice(values, length)

    first = np.arange(length) == rng.integers(length)
    return (
        offset
        + np.stack(
            [
                draw(rng.random(40)),
                draw(rng.normal(size=40)),
                draw(np.exp(3 * rng.normal(size=40))),
                np.where(first, 0, draw(rng.uniform(1, 3, 40))),  # An isolated minimum.
                np.where(first, 50, draw(rng.random(40) * 1e-3)),  # A crowd and an outlier.
                draw(rng.integers(0, 3, 40)),  # Ties.
            ]
        )
    ).astype(dtype)


def mixed(rng, size, length, dtype=np.float32):
    """A population that runs from crowded to nearly isolated."""
    scale = np.exp(rng.uniform(-3.5, 0.5, (size, 1)))
    return (rng.exponential(size=(size, length)) * scale + rng.normal(size=(size, 1))).astype(dtype)


def isolated(rng, size, length, dtype=np.float32):
    costs = rng.uniform(1, 3, (size, length))
    costs[np.arange(size), rng.integers(length, size=size)] = 0
    return costs.astype(dtype)


def with_special_rows(rng, length):
    """Distinct valid rows, and a batch of their copies that ends in an empty and two bad rows."""
    valid = np.concatenate([rows(rng, length, np.float32), rng.random((4, length), np.float32)])
    valid[-4, 1:] = valid[-3, :2] = np.inf
    valid[-2, :3], valid[-1, :3] = -1, [0, 1e-30, 0.5]
    batch = np.tile(valid, (100, 1))
    batch[-3], batch[-2, 2], batch[-1, 2] = np.inf, np.nan, -np.inf
    return valid, batch
