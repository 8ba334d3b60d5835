"""The excess costs of each instance, for `geometry` and `bounds`."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.barriers import as_unknown
from jsoftmin._backend.elementary import divide, log1p, ratio
from jsoftmin._base.autodiff import evaluated_by
from jsoftmin._base.checks import Axis, Values
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import finite_candidates, finite_excess, tie_shares


class Options(TypedDict, total=False):
    """The keywords that say how to read costs, as in `jsoftmin.softmin`."""

    axis: Axis
    weights: Values | None
    log_weights: Values | None
    where: Values | None
    maximize: bool


_DEFAULTS = Options(axis=-1, weights=None, log_weights=None, where=None, maximize=False)


def check_options(costs: Values, options: Options, keep_level: bool = False) -> Arguments:
    """`check_arguments`, for a function that takes ``**options``."""
    for name in options.keys() - _DEFAULTS.keys():
        raise TypeError(f"Got an unexpected keyword {name!r}. The options are {list(_DEFAULTS)}.")
    return check_arguments(costs, **(_DEFAULTS | options), keep_level=keep_level)


def check_epsilon(given: Arguments, epsilon: Values) -> Array:
    """Checks the width of the near-optimal set for these costs."""
    return given.check_per_instance("epsilon", epsilon, 0, "at least 0")


class Landscape:
    """The excess costs in a kernel, split at `epsilon`. Row values keep the reduced axis.

    A set of candidates is an array of 1 and 0. One of infinite cost is never near.

    Attributes:
      excess: That of the present candidates, and +inf elsewhere.
      gap: The same, but a weight of 0 need not make it +inf.
    """

    def __init__(self, tile: Tile, epsilon: Any) -> None:
        self.tile, self.epsilon = tile.with_absent_as_infinite(), epsilon
        self._rows, self.excess, self.gap = self.tile, self.tile.gap, self.tile.gap
        any_nan = tile.layout.sum(jnp.abs(self.tile.candidates.costs)) + tile.total
        self.is_invalid = self.tile.is_invalid(any_nan)
        if epsilon is not None:
            self.is_invalid |= ~(epsilon >= 0)

    def excess_at(self, level: Array) -> Array:
        """`level`, which is one of the excess costs."""
        return level

    def beyond(self, level: Array | None) -> Array:
        """The candidates whose excess is above `level`, or above 0."""
        largest = jnp.finfo(self.tile.dtype).max
        return self.tile.layout.step(
            self.gap if level is None else self.gap - jnp.minimum(level, largest)
        )

    def mass(self, chosen: Array) -> Array:
        """The prior mass of a set, or its logarithm if the prior is `in_logs`. Not normalised."""
        return self.tile.log_mass_of(chosen > 0) if self.tile.in_logs else self.tile.sum(chosen)

    @cached_property
    def far(self) -> Array:
        """The `mass` beyond `epsilon`."""
        return self.mass(self.beyond(self.epsilon))

    @cached_property
    def near(self) -> Array:
        """The `mass` within `epsilon`. Counts are exact, so that they need no second sum."""
        tile = self.tile
        if tile.mass is None and isinstance(tile.length, int) and tile.length <= 2**24:
            return tile.total - self.far
        return self.mass(1 - self.beyond(self.epsilon))

    def near_share(self) -> Array:
        """M, the share of the prior within `epsilon`."""
        if self.tile.in_logs:
            return self.tile.mean(1 - self.beyond(self.epsilon))
        return divide(self.near, self.tile.total)

    def near_nats(self) -> Array:
        """log(1/M)."""
        if self.tile.in_logs:
            return self.tile.log_inverse_share(self.beyond(self.epsilon) == 0)
        return log1p(ratio(self.far, self.near))

    def near_count(self) -> Array:
        """The number of present candidates within `epsilon`."""
        if self.tile.candidates.weights is None:
            return self.near
        return self.tile.layout.sum(self.tile.if_present(1 - self.beyond(self.epsilon), 0))

    @cached_property
    def next_level(self) -> Array:
        """Δ, the smallest positive excess; +inf if there is none."""
        rows = self._rows  # XLA would store an `excess` that two reductions shared.
        excess = jnp.abs(rows.layout.difference(rows.candidates.costs, rows.best))
        level = rows.layout.least_positive(excess)
        return self.excess_at(jnp.where(rows.is_empty(), jnp.inf, level))

    def last_level(self) -> Array:
        """R, the largest excess."""
        rows, signed = self._rows, self.tile.candidates.signed
        worst = rows.layout.max(rows.if_present(signed(rows.candidates.costs), -jnp.inf))
        return self.excess_at(rows.layout.difference(worst, signed(rows.best)))

    def or_nan(self, x: Any) -> Any:
        """`x`, with NaN in the value and the derivatives of each invalid instance."""
        factor = jnp.where(self.is_invalid, jnp.nan, jnp.ones_like(self.tile.best))
        return jax.tree.map(lambda x: x * factor, x)


class WholeLandscape(Landscape):
    """The `Landscape` of a whole batch, with derivatives."""

    def __init__(self, candidates: Candidates, epsilon: Array | None = None) -> None:
        fixed = Landscape(Tile(as_unknown(lax.stop_gradient(candidates))), epsilon)
        self._rows, self.epsilon, self.is_invalid = fixed.tile, epsilon, fixed.is_invalid
        self.tile = Tile(candidates, best=jnp.where(self.is_invalid, jnp.nan, fixed.tile.best))
        self._finite_excess = finite_excess(candidates, self.tile.best)
        self.gap = jnp.where(finite_candidates(self.tile), self._finite_excess, jnp.inf)
        self.excess = self.tile.if_present(self.gap, jnp.inf)

    def excess_at(self, level: Array) -> Array:
        """`level`, with the derivative of the excess costs equal to it, shared as the prior is."""
        level = lax.stop_gradient(level)
        share, _ = tie_shares(self.tile, level)
        moved = self._finite_excess - lax.stop_gradient(self._finite_excess)
        return level + self.tile.layout.sum(share * moved)


def survey(formula: Callable[..., Any], has_temporaries: bool = False) -> Callable[..., Any]:
    """``formula(landscape, *rest)`` as a differentiable function of candidates, ε and the rest."""

    def run(kind: Any, rows: Any, epsilon: Array | None = None, *rest: Any) -> Any:
        landscape = kind(rows, epsilon)
        return landscape.or_nan(formula(landscape, *rest))

    def fast(candidates: Candidates, *rest: Any) -> Any:
        return candidates.map(partial(run, Landscape), *rest, has_temporaries=has_temporaries)

    return partial(evaluated_by, fast, partial(run, WholeLandscape))
