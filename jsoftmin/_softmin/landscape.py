"""The excess costs of each instance with their derivatives, for `geometry` and `bounds`."""

import functools
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.barriers import as_unknown
from jsoftmin._backend.schedule import map_differentiable
from jsoftmin._base.checks import Axis, Values
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import Gibbs, finite_candidates, finite_excess, tie_shares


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


class Landscape:
    """The excess costs of each instance, with derivatives. Row values keep the reduced axis.

    Attributes:
      finite: The unmasked candidates of finite cost, zero weights included.
      level: The excess cost of the `finite` candidates, and 0 elsewhere.
      excess: The excess cost of the present candidates, and +inf elsewhere.
    """

    def __init__(self, candidates: Candidates, inv_temp: Array) -> None:
        self.candidates, self.inv_temp = candidates, inv_temp
        fixed = Tile(as_unknown(lax.stop_gradient(self.candidates)))
        invalid = fixed.is_invalid(fixed.sum(fixed.excess)) | ~(self.inv_temp >= 0)
        self.tile = Tile(self.candidates, best=jnp.where(invalid, jnp.nan, fixed.best))
        self.finite = finite_candidates(self.tile)
        self.level = finite_excess(self.candidates, self.tile.best)
        self.excess = self.tile.if_present(jnp.where(self.finite, self.level, jnp.inf), jnp.inf)

    @cached_property
    def gibbs(self) -> Gibbs:
        """The Gibbs distribution at `inv_temp`."""
        return Gibbs(self.candidates, self.inv_temp)

    @cached_property
    def rate(self) -> Array:
        """λ, but 0 at λ = inf, for a formula whose limit there is set apart."""
        return jnp.where(self.inv_temp == jnp.inf, 0, self.inv_temp)

    def count(self, chosen: Array) -> Array:
        """The number of present candidates that are `chosen`."""
        present = self.tile.if_present(chosen, False)
        return jnp.sum(present, -1, jnp.int32, keepdims=True).astype(self.tile.dtype)

    def mass(self, chosen: Array) -> Array:
        """The prior mass of the `chosen` candidates."""
        return self.tile.mean(chosen.astype(self.tile.dtype))

    def within(self, epsilon: Array | float) -> Array:
        """The ε-near-optimal candidates. One of infinite cost never is."""
        return self.finite & (self.level <= epsilon)

    def excess_at(self, level: Array) -> Array:
        """`level`, with the derivative of the excess costs equal to it, shared as the prior is."""
        level = lax.stop_gradient(level)
        share, _ = tie_shares(self.tile, level)
        moved = self.level - lax.stop_gradient(self.level)
        return level + self.tile.layout.sum(share * moved)

    @cached_property
    def next_level(self) -> Array:
        """Δ, the smallest positive excess; +inf if there is none."""
        excess = lax.stop_gradient(self.excess)
        return self.excess_at(self.tile.layout.min(jnp.where(excess > 0, excess, jnp.inf)))

    @cached_property
    def last_level(self) -> Array:
        """R, the largest excess."""
        excess = self.tile.if_present(lax.stop_gradient(self.excess), 0)
        return self.excess_at(self.tile.layout.max(excess))

    def or_nan(self, x: Array) -> Array:
        """`x`, with NaN in the value and the derivatives of each invalid instance."""
        return x * jnp.where(jnp.isnan(self.tile.best), jnp.nan, jnp.ones_like(self.tile.best))


@functools.partial(jax.jit, static_argnums=0)
def survey(
    formula: Callable[..., Array],
    given: Arguments,
    inv_temp: Array | float,
    *per_instance: Array,
    over_candidates: tuple[Any, ...] = (),
) -> Array:
    """``formula(landscape, *per_instance, *over_candidates)``, and NaN for an invalid instance."""
    candidates = given.candidates()
    values = (candidates.per_instance(jnp.asarray(x)) for x in (inv_temp, *per_instance))

    def of_rows(candidates: Candidates, inv_temp: Array, *rest: Array) -> Array:
        landscape = Landscape(candidates, inv_temp)
        return landscape.or_nan(formula(landscape, *rest))[..., 0]

    return map_differentiable(of_rows, candidates, *values, *over_candidates)


def describe(
    formula: Callable[..., Array],
    costs: Values,
    options: Options,
    inv_temp: Values,
    *epsilon: Values,
) -> Array:
    """`survey`, from a public function's own arguments."""
    given = check_options(costs, options)
    widths = [check_epsilon(given, x) for x in epsilon]
    return survey(formula, given, given.check_inv_temp(inv_temp), *widths)


def check_epsilon(given: Arguments, epsilon: Values) -> Array:
    """Checks the width of the near-optimal set for these costs."""
    return given.check_per_instance("epsilon", epsilon, 0, "at least 0")
