"""What the criteria share that have no units, and need λ to be small enough.

Each is a divergence from the weights at λ = 0, which grows as λ² at first and then levels off at a
ceiling. The solver looks for the least temperature 1/λ that keeps it within a budget.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, log, log1p
from jsoftmin._base.margins import noise
from jsoftmin._criteria.criterion import Search
from jsoftmin._softmin.candidates import Masses, Tile


def straightened(divergence: Array, ceiling: Array) -> Array:
    """Undoes the levelling off, so that secant steps in log λ are nearly linear."""
    return -log1p(divide(-divergence, ceiling))


def temperature_search(
    measure: Callable[[Array], tuple[Array, Array]],
    goal: Array,
    ceiling: Array,
    spread: Array,
    always_met: Array,
) -> Search:
    """The search for 1/λ.

    Args:
      measure: Maps λ to the residual of a `Search`, and the `straightened` divergence.
      goal: The `straightened` budget. If it is 0 or less, no λ > 0 will do.
      ceiling: The divergence at λ = inf.
      spread: A typical excess cost, which sets the first try; NaN for bad input.
      always_met: Whether λ = inf will do.
    """

    def probe(temperature: Array) -> tuple[Array, Array]:
        residual, reached = measure(divide(1, temperature))
        # The first step assumes that the divergence grows as λ², as it does for small λ.
        return residual, 0.5 * log(divide(goal, reached))

    info = jnp.finfo(goal.dtype)
    hottest = jnp.full_like(goal, info.max)  # Its λ counts as 0. No other is safe for every gap.
    start = spread / (2.5 * jnp.sqrt(goal * ceiling) + goal)
    known = jnp.where(always_met, 0, jnp.where(goal <= 0, jnp.inf, -jnp.ones_like(goal)))
    known = jnp.where(jnp.isnan(spread), jnp.nan, known)
    return Search(probe, hottest, known, jnp.clip(start, 8 * info.tiny, hottest))


def tile_search(
    tile: Tile,
    masses: Masses,
    measure: Callable[[Array], tuple[Array, Array]],
    goal: Array,
    always_met: Array,
    typical: Array | None = None,
) -> Search:
    """`temperature_search` for each row of a tile, whose ceiling is log(1/W₀).

    The first try follows the mean excess, or else a `typical` excess where that is a number.
    """
    spread = masses.mean if typical is None else jnp.where(typical > 0, typical, masses.mean)
    spread = jnp.where(tile.is_invalid(masses.mean), jnp.nan, spread)
    goal, always_met = jnp.where(tile.is_empty(), 0, goal), always_met & ~tile.is_empty()
    return temperature_search(measure, goal, masses.log_inverse_tie_share, spread, always_met)


def log_prior_search(
    tile: Tile, divergence: Callable[[Array], Array], budget: Array, limit: Array, unit: Array
) -> Search:
    """`tile_search` for a prior in logarithms, whose `Masses` may underflow.

    Args:
      tile: The instances.
      divergence: Maps λ to nats, and to log(1/W₀) at λ = inf.
      budget: What it may reach, with the safety margin taken off.
      limit: The same without the margin.
      unit: The divergence that the margin is a share of.
    """
    finite = tile.finite_only()
    floor = tile.log_inverse_share(tile.excess < jnp.inf)
    ceiling = finite.log_inverse_share(tile.excess == 0)
    always = ((floor + ceiling) * (1 + noise(tile.dtype)) <= limit) & ~tile.is_empty()
    ceiling = jnp.minimum(ceiling, 2.0**40)  # It only steers, and must leave room to divide by it.

    def measure(inv_temp: Array) -> tuple[Array, Array]:
        used = divergence(inv_temp)
        return divide(budget - used, unit), straightened(used - floor, ceiling)

    goal = jnp.where(tile.is_empty(), 0, straightened(budget - floor, ceiling))
    spread = finite.mean_excess()
    spread = jnp.where(tile.is_invalid(spread + tile.total), jnp.nan, spread)
    return temperature_search(measure, goal, ceiling, spread, always)
