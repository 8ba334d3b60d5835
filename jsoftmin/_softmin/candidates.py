"""Costs with their prior, mask and sign, and the excess costs that every formula starts from."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import divide, exp, log, log1p, ratio
from jsoftmin._backend.layout import Layout, Work
from jsoftmin._backend.schedule import map_rows
from jsoftmin._base.arrays import with_rank
from jsoftmin._softmin.prior import LogWeights, Prior

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Candidates:
    """A batch of instances: arrays of one rank, with the candidates on the last axis.

    The mask, prior and sign stay unapplied, so that they cost no copy of the whole batch.
    `origin` is the axis that they came from, counted from the end. It affects only the speed.
    With `allows_overflow`, a cost of −inf gives the soft-min's limit, and is not invalid.
    `stored_as` is the half-precision type of the array in memory that the costs were widened from.
    """

    costs: Array
    weights: Prior | None
    where: Array | None
    maximize: bool = dataclasses.field(metadata={"static": True})
    origin: int = dataclasses.field(default=-1, metadata={"static": True})
    allows_overflow: bool = dataclasses.field(default=False, metadata={"static": True})
    stored_as: Any = dataclasses.field(default=None, metadata={"static": True})

    def signed(self, x: Any) -> Any:
        """Converts between the user's orientation and the one in which smaller is better."""
        return -x if self.maximize else x

    def per_instance(self, x: Array) -> Array:
        """Gives a scalar, or an array over the batch, the rank and type of the costs."""
        return with_rank(x[..., None], self.costs.ndim).astype(self.costs.dtype)

    def map(self, kernel: Callable[..., T], *per_instance: Array, **work: bool) -> T:
        """Runs ``kernel(tile, *per_instance)`` over the batch, without derivatives.

        The keywords describe the kernel, and are the fields of `Work`.
        """
        return map_rows(
            lambda layout, rows, *rest: kernel(Tile(rows, layout), *rest),
            *lax.stop_gradient((self, *per_instance)),
            work=Work(**work, is_masked=not self.is_uniform, stored_as=self.stored_as),
            origin=self.origin,
        )

    def counted(self) -> Array:
        """Which instances have a finite candidate. The others are padding."""
        return ~self.map(Tile.is_empty, has_temporaries=False)

    def only(self, kept: Array) -> "Candidates":
        """Masks the other candidates too, which renormalises the prior over those `kept`."""
        return dataclasses.replace(self, where=kept if self.where is None else kept & self.where)

    def finite_only(self) -> "Candidates":
        """Masks the candidates of cost +inf."""
        return self.only(self.signed(self.costs) != jnp.inf)

    @property
    def layout(self) -> Layout:
        """The verbs for the whole batch, which can be differentiated."""
        return Layout()

    @property
    def is_uniform(self) -> bool:
        """Whether there is neither a prior nor a mask."""
        return self.weights is None and self.where is None


class Tile:
    """Some instances in the layout that the schedule chose. Row values keep the reduced axis.

    A candidate is *present* if it is unmasked and has positive weight. If the prior is `in_logs`,
    the `mass` of a present candidate may underflow to 0, so products with it need a `Tilt`.
    """

    def __init__(
        self, candidates: Candidates, layout: Layout | None = None, best: Array | None = None
    ) -> None:
        self.candidates = candidates
        self.layout = layout or candidates.layout
        self.dtype = candidates.costs.dtype
        self.length = candidates.costs.shape[self.layout.axis]
        self.in_logs = isinstance(candidates.weights, LogWeights)
        if best is not None:
            self.best = best

    @cached_property
    def mass(self) -> Array | None:
        """The prior up to a factor for each row; None if uniform, NaN if invalid."""
        weights, where = self.candidates.weights, self.candidates.where
        if weights is None:
            return None if where is None else jnp.where(where, jnp.ones((), self.dtype), 0)
        if isinstance(weights, LogWeights):
            return exp(self.log_mass)
        weights = jnp.where((weights >= 0) & (weights < jnp.inf), weights, jnp.nan)
        if where is not None:
            weights = jnp.where(where, weights, 0)
        # Every formula is homogeneous in the mass, so the scale carries no derivative.
        total, shrunk = (self.layout.sum(lax.stop_gradient(weights) * x) for x in (1, 2.0**-64))
        large = total > 2.0**64
        mass = ratio(jnp.where(large, weights * 2.0**-64, weights), jnp.where(large, shrunk, total))
        # A mass whose reciprocal would overflow counts as 0, and keeps its derivative.
        return mass - lax.stop_gradient(jnp.where(mass < 2 * jnp.finfo(self.dtype).tiny, mass, 0))

    @cached_property
    def log_weights(self) -> Array:
        """The logarithm of the prior, up to a constant: −inf if absent, and NaN if invalid."""
        weights, where = self.candidates.weights, self.candidates.where
        if not isinstance(weights, LogWeights):
            mass = jnp.ones_like(self.candidates.costs) if self.mass is None else self.mass
            return self.if_present(log(self.if_present(mass, 1)), -jnp.inf)
        logs = jnp.where(weights.values < jnp.inf, weights.values, jnp.nan)
        return logs if where is None else jnp.where(where, logs, -jnp.inf)

    @cached_property
    def log_mass(self) -> Array:
        """The logarithm of the `mass`."""
        logs = self.log_weights
        return logs - self.finite_max(logs) if self.in_logs else logs

    @cached_property
    def total(self) -> Array:
        """The sum of the mass; 1 if there is none."""
        if self.mass is None:
            return jnp.asarray(self.length, self.dtype)
        if self.candidates.weights is None and self.candidates.where is not None:
            total = self.layout.count(self.candidates.where, self.dtype)
        else:
            total = self.layout.sum(self.mass)
        return jnp.where(total == 0, 1, total)

    @cached_property
    def best(self) -> Array:
        """The best present cost, in the user's orientation."""
        if self.candidates.maximize:
            return self.layout.max(self.if_present(self.candidates.costs, -jnp.inf))
        return self.layout.min(self.if_present(self.candidates.costs, jnp.inf))

    @cached_property
    def gap(self) -> Array:
        """Each cost's distance above the best, whether or not its candidate is present."""
        costs, largest = self.candidates.costs, jnp.finfo(self.dtype).max
        if self.candidates.maximize:  # An empty instance must not give inf − inf.
            return self.layout.difference(jnp.maximum(self.best, -largest), costs)
        return self.layout.difference(costs, jnp.minimum(self.best, largest))

    @cached_property
    def excess(self) -> Array:
        """The excess costs δ; 0 for an absent candidate."""
        return self.if_present(self.gap, 0)

    def with_absent_as_infinite(self) -> "Tile":
        """This tile with the worst cost written over the absent candidates, whose gap is then inf.

        Sums of exp(−λ·gap) then need no select, which would keep them from fusing.
        """
        if self.mass is None:
            return self
        costs = self.if_present(self.candidates.costs, self.candidates.signed(jnp.inf))
        best = (self.layout.max if self.candidates.maximize else self.layout.min)(costs)
        return Tile(dataclasses.replace(self.candidates, costs=costs), self.layout, best)

    def finite_only(self) -> "Tile":
        """This tile without its candidates of cost +inf."""
        return Tile(self.candidates.finite_only(), self.layout, self.best)

    def if_present(self, x: Array, otherwise: float) -> Array:
        """`x` at the present candidates."""
        present = self.candidates.where
        if self.in_logs:
            present = self.log_weights > -jnp.inf
        elif self.candidates.weights is not None and self.mass is not None:
            present = self.mass > 0
        return x if present is None else jnp.where(present, x, otherwise)

    def weighted(self, x: Any) -> Array:
        """`x` times the mass."""
        return x if self.mass is None else self.mass * x

    def sum(self, x: Array) -> Array:
        """Σ mass·x over each row."""
        if self.in_logs:  # A mass that has underflowed still carries an infinite x.
            return self.layout.dot(jnp.where(jnp.isinf(x), 1, self.weighted(jnp.ones_like(x))), x)
        return self.layout.sum(x) if self.mass is None else self.layout.dot(self.mass, x)

    def mean(self, x: Array) -> Array:
        """Σ w·x over each row, for the normalised prior w."""
        return divide(self.sum(x), self.total)

    def mean_excess(self) -> Array:
        """μ = Σ w·δ, even where Σ δ would overflow."""
        if self.in_logs:
            return self.sum(divide(self.excess, self.total))
        if self.candidates.weights is not None:
            return self.mean(self.excess)
        # The abs hides the product from the sum, which `Layout.dot` does at a higher cost.
        return self.mean_of_scaled(self.layout.sum(jnp.abs(self.excess * self.scale)))

    @property
    def scale(self) -> float:
        """A power of two that keeps a sum over the mass from overflowing."""
        is_counted = self.candidates.weights is None and isinstance(self.length, int)
        return 0.5 ** self.length.bit_length() if is_counted else 1

    def mean_of_scaled(self, total: Array) -> Array:
        """The mean of x, from Σ mass·x·`scale`."""
        # A constant divisor would become a rounded reciprocal, and [0, 1, 2] must give exactly 1.
        return divide(total, jnp.where(total == 0, 1, self.total * self.scale))

    def log_inverse_least_weight(self) -> Array:
        """log(1/w_min), which is log N for a uniform prior."""
        if self.mass is None:
            return log(self.total)
        if self.in_logs:
            return log(self.total) - self.layout.min(self.if_present(self.log_mass, 0))
        return log(divide(self.total, self.layout.min(self.if_present(self.mass, 1))))

    def finite_max(self, x: Array) -> Array:
        """The row maximum as a constant, and 0 where it is not finite."""
        largest = self.layout.max(lax.stop_gradient(x))
        return jnp.where(jnp.isfinite(largest), largest, 0)

    def log_sum_exp(self, x: Array) -> Array:
        """log Σ exp(x) over each row, with no mass."""
        largest = self.finite_max(x)
        total = self.layout.sum(exp(x - largest))
        return jnp.where(total == 0, -jnp.inf, largest + log(jnp.where(total == 0, 1, total)))

    def log_mass_of(self, chosen: Array) -> Array:
        """The logarithm of the mass of the `chosen` candidates."""
        return self.log_sum_exp(jnp.where(chosen, self.log_mass, -jnp.inf))

    def log_inverse_share(self, chosen: Array) -> Array:
        """log(1/M) for the share M of the chosen. The rest is summed too, as 1 − M would cancel."""
        rest, share = (self.mean(x.astype(self.dtype)) for x in (~chosen, chosen))
        if not self.in_logs:
            return log1p(ratio(rest, share))
        nats = log1p(ratio(rest, jnp.where(share < rest, 1, share)))
        return jnp.where(share < rest, log(self.total) - self.log_mass_of(chosen), nats)

    def is_empty(self) -> Array:
        """Whether a row has no finite present candidate."""
        return self.candidates.signed(self.best) == jnp.inf

    def has_overflowed(self) -> Array:
        """Whether a row's best cost is −inf."""
        return self.candidates.signed(self.best) == -jnp.inf

    def is_invalid(self, row_sum: Array) -> Array:
        """Whether a row has a NaN or −inf cost or a bad weight, given any sum over its excess."""
        return jnp.isnan(row_sum) | ~(self.candidates.signed(self.best) > -jnp.inf)

    def only_if(
        self,
        needed: Array,
        kernel: Callable[..., T],
        *per_instance: Any,
        otherwise: Callable[..., T] | None = None,
        has_temporaries: bool = True,
    ) -> T:
        """``kernel(tile, *per_instance)``. If no row needs it, maybe `otherwise` or zeros."""

        def on_tile(f: Callable[..., T]) -> Callable[..., T]:
            return lambda layout, rows, best, *rest: f(Tile(rows, layout, best), *rest)

        return self.layout.only_if(
            needed,
            on_tile(kernel),
            otherwise and on_tile(otherwise),
            (self.candidates, self.best, *per_instance),
            Work(has_temporaries, is_masked=not self.candidates.is_uniform),
        )


class Masses(NamedTuple):
    """How a tile's mass divides.

    Attributes:
      ties: That of the minimisers.
      rest: That of the other finite costs.
      infinite: That of the infinite costs.
      mean: The mean excess of the finite costs; NaN if a cost is.
    """

    ties: Array
    rest: Array
    infinite: Array
    mean: Array

    @classmethod
    def of(cls, tile: Tile) -> "Masses":
        """Measures a tile. Signs stand in for comparisons, which would not fuse into the sums."""
        above = jnp.sign(tile.excess)
        plain = cls(
            tile.sum(1 - above), tile.sum(above), jnp.zeros_like(tile.best), tile.mean_excess()
        )

        def with_infinite(tile: Tile, plain: Masses) -> Masses:
            finite, is_infinite = tile.finite_only(), (tile.excess == jnp.inf).astype(tile.dtype)
            rest = tile.sum(jnp.sign(tile.excess) - is_infinite)
            return cls(plain.ties, rest, tile.sum(is_infinite), finite.mean_excess())

        return tile.only_if(plain.mean == jnp.inf, with_infinite, plain, otherwise=lambda _, x: x)

    @property
    def log_inverse_tie_share(self) -> Array:
        """log(1/W₀), for the minimisers' share W₀ of the finite mass."""
        return log1p(divide(self.rest, self.ties))
