"""Gibbs weights and the soft-min's derivatives, in forms that neither cancel nor overflow.

Each rule is written in terms of differentiable quantities, so it serves every order and mode.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import divide, exp, expm1, log, ratio
from jsoftmin._backend.layout import Layout
from jsoftmin._base.arrays import horner
from jsoftmin._base.autodiff import evaluated_by, is_moving, keep_rule, saturate
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.partition import Relaxation, relax_tile
from jsoftmin._softmin.prior import LogWeights
from jsoftmin._softmin.tilt import Tilt

SERIES_RADIUS = 0.5


@functools.partial(jax.jit, static_argnames=("normalize", "with_weights", "with_slope"))
def relax(
    candidates: Candidates,
    inv_temp: Array,
    *,
    normalize: bool = True,
    with_weights: bool = False,
    with_slope: bool = False,
) -> Relaxation:
    """`relax_tile` over a batch, differentiable in all but `best` and `slope`."""
    rule = functools.partial(_relax, normalize, with_weights, with_slope)
    return keep_rule(rule, candidates, inv_temp)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _relax(
    normalize: bool, with_weights: bool, with_slope: bool, candidates: Candidates, inv_temp: Array
) -> Relaxation:
    def kernel(tile: Tile, inv_temp: Array) -> Relaxation:
        result = relax_tile(tile, inv_temp, normalize=normalize, with_weights=with_weights)
        if not with_slope:
            return result
        return result._replace(slope=_slope(tile, inv_temp, result, normalize))

    work = {"has_temporaries": False, "output_is_elementwise": with_weights}
    return candidates.map(kernel, inv_temp, **work).divided()


def _slope(tile: Tile, inv_temp: Array, result: Relaxation, normalize: bool) -> Array:
    """∂E/∂λ. An ordinary row needs one more sum, and none of the guards of `Gibbs`."""

    def careful(tile: Tile, inv_temp: Array) -> Array:
        return Gibbs(tile.candidates, inv_temp, normalize, tile.layout).error_by_inv_temp()

    def quick() -> Array:
        rows, info = tile.with_absent_as_infinite(), jnp.finfo(tile.dtype)
        log_ratio, terms = inv_temp * result.error, result.weights
        u = jnp.maximum(inv_temp * ((result.error if normalize else 0) - rows.gap), -info.max)
        if normalize:  # The KL divergence, with p and w both scaled by the total mass.
            p = terms * divide(rows.total, result.partition)
            nats = divide(rows.layout.sum(divergence_terms(u, p, rows.weighted(1))), rows.total)
        else:  # The entropy.
            nats = log_ratio - divide(rows.layout.dot(u, terms), result.partition)
        # The square of the rounding error in λE is added to the divergence.
        is_accurate = (nats > 256 * info.eps * log_ratio**2 + info.tiny**0.5) & (nats < jnp.inf)
        is_flat = result.error == 0
        slope = jnp.where(is_flat, 0, saturate(divide(divide(-nats, inv_temp), inv_temp)))
        is_done = is_accurate | is_flat
        return jnp.where(is_done, slope, tile.only_if(~is_done, careful, inv_temp))

    if tile.in_logs:
        return careful(tile, inv_temp)
    return tile.layout.first_attempt(quick, lambda: careful(tile, inv_temp))


class Gibbs:
    """The Gibbs distribution of each instance, and what else the derivatives are made of.

    It is differentiable over a whole batch. Inside a kernel, give it the tile's `layout`.
    """

    def __init__(
        self,
        candidates: Candidates,
        inv_temp: Array,
        normalize: bool = True,
        layout: Layout | None = None,
        with_slope: bool = False,
    ) -> None:
        options = {"normalize": normalize, "with_weights": True}
        if layout is None:
            self.result = relax(candidates, inv_temp, with_slope=with_slope, **options)
        else:
            self.result = relax_tile(Tile(candidates, layout), inv_temp, **options).divided()
        best = lax.stop_gradient(self.result.best)
        self.tile = Tile(candidates, layout, best)
        self.tile.gap = Tile(candidates, best=best).gap  # This one is 0 at a best cost of −inf too.
        self.normalize = normalize
        self.is_hard = inv_temp == jnp.inf
        self.rate = jnp.where(self.is_hard, 0, inv_temp)
        self.partition = self.result.partition
        if self.tile.in_logs:  # The exponent and the partition then share a scale of their own.
            self.tilt = Tilt.of(self.tile, inv_temp)
            self.exponent = self.tilt.exponent
            self.partition = jnp.where(jnp.isnan(best), jnp.nan, self.tilt.partition)
        self.finite = finite_candidates(self.tile)
        self.excess = finite_excess(candidates, best)
        # A derivative that would overflow is capped at this, which leaves room to sum a batch.
        self.ceiling = float(jnp.finfo(self.tile.dtype).max) * 2.0**-24

    @cached_property
    def exponent(self) -> Array:
        """−λδ, or −inf for a candidate that is never chosen."""
        exponent = -self.rate * self.excess
        if self.tile.candidates.weights is not None:  # A zero weight may lie below the minimum.
            limit = math.log(self.ceiling)
            too_high = (exponent > limit) | (self.is_hard & (self.excess < 0))
            exponent = jnp.where(too_high, limit, exponent)
        never = ~self.finite | (self.is_hard & (self.excess > 0)) | (exponent == -jnp.inf)
        return jnp.where(never, -jnp.inf, exponent)

    def log_weights(self) -> Array:
        """log p, which stays exact where p underflows."""
        log_weights = self.exponent - log(self.partition)
        if self.tile.in_logs:
            log_weights = self.tilt.log_terms - log(self.partition)
        elif self.tile.mass is not None:
            log_weights += self.tile.log_mass
        return jnp.where(log_weights == -jnp.inf, -jnp.inf, log_weights)

    @cached_property
    def log_density(self) -> Array:
        """log(p/w), which is −λc."""
        return self.exponent - log(divide(self.partition, self.tile.total))

    @cached_property
    def prior(self) -> Array:
        """w, normalised."""
        return divide(self.tile.weighted(jnp.ones_like(self.excess)), self.tile.total)

    def expect(self, x: Array) -> Array:
        """Σ p·x over the finite candidates."""
        return self.tile.layout.sum(self.result.weights * jnp.where(self.finite, x, 0))

    def capped(self, slope: Array, limit: float) -> Array:
        """A derivative in the weights, saturated where the weight is 0."""
        too_steep = (jnp.abs(slope) > limit) & (self.tile.mass == 0)
        return saturate(jnp.where(too_steep, jnp.sign(slope) * limit, slope))

    def _centred(self, moves: Array) -> Array:
        """c = ρ − D."""
        centred = self.excess - jnp.where(moves, self.result.error, 0)
        if self.tile.candidates.weights is None:
            return centred
        if self.tile.in_logs:  # The best cost may lie any number of nats below those that count.
            is_far = (self.rate * self.result.error > 1) & moves & (self.exponent > -jnp.inf)
            nats, rate = jnp.where(is_far, self.log_density, 0), jnp.where(is_far, self.rate, 1)
            centred = jnp.where(is_far, divide(-nats, rate), centred)
        # If one weight dominates, its c is smaller than the rounding error of D. The exact c has
        # Σ w·expm1(−λc) = 0, so the computed sum measures that error.
        u = jnp.where(self.finite, -self.rate * centred, -jnp.inf)
        terms = jnp.where(jnp.abs(u) < 1e-20, centred, divide(-expm1(u), self.rate))
        drift = self.tile.mean(self.tile.if_present(terms, 0))
        if self.tile.in_logs:  # w·exp(u) is p, which has not overflowed.
            gains = self.tile.layout.sum(jnp.where(u > 1, self.prior - self.result.weights, 0))
            drift = self.tile.mean(self.tile.if_present(jnp.where(u > 1, 0, terms), 0))
            drift += ratio(gains, self.rate)
        return centred - lax.stop_gradient(jnp.where(moves & jnp.isfinite(drift), drift, 0))

    def normalized_slopes(self) -> tuple[Array, Array]:
        """∂E/∂λ = −Σ w·c²·ψ(−λc) and ∂E/∂w = c·(exp(−λc) − 1)/(−λc), where c = ρ − D.

        For a prior in logarithms, the second is ∂E/∂log w.
        """
        tile = self.tile
        moves = (self.result.error != jnp.inf) & ~self.is_hard & ~tile.is_empty()
        centred = self._centred(moves)
        u = -self.rate * centred
        small = (jnp.abs(u) < SERIES_RADIUS) & self.finite & moves
        near_c, near_u = jnp.where(small, centred, 0), jnp.where(small, u, 0)
        series = psi(near_u)
        far = ~small & moves & (self.finite | tile.if_present(jnp.ones_like(small), False))
        temperature = divide(1, jnp.where(self.rate > 0, self.rate, 1))
        prior, log_density = self.prior, self.log_density
        far_u = jnp.where(far & (self.exponent > -jnp.inf), log_density, 0)
        far_sum = tile.layout.sum(jnp.where(far, self.result.weights * (far_u - 1) + prior, 0))
        by_inv_temp = -tile.layout.sum(prior * series * near_c * near_c)
        by_inv_temp -= far_sum * temperature * temperature

        by_weight = near_c * (exp(near_u) - near_u * series)
        if tile.in_logs:
            far_slope = jnp.where(far, prior - self.result.weights, 0) * temperature
            return saturate(by_inv_temp), prior * by_weight + far_slope
        log_temperature = log(temperature)
        highest = jnp.maximum(self.exponent, log_density + log_temperature)
        saturated = highest >= math.log(self.ceiling)
        density = exp(jnp.where(saturated, 0, log_density + log_temperature))
        by_weight += jnp.where(far, temperature - density, 0)
        by_weight = jnp.where(
            saturated & ~small & (moves | (self.excess < 0)), -self.ceiling, by_weight
        )
        return saturate(by_inv_temp), divide(by_weight, tile.total)

    def error_by_costs(self) -> Array:
        """∂(D − min ρ)/∂ρ: p, less each minimiser's share of the minimum."""
        tile, p = self.tile, self.result.weights
        share, alone = tie_shares(tile)
        rest = tile.layout.sum(jnp.where(alone, 0, p))  # 1 − p, without that difference.
        return jnp.where(alone, -rest, p - share)

    def error_by_inv_temp(self) -> Array:
        """∂E/∂λ. Unnormalised, it is −(E + Σ p·δ)/λ."""
        if self.normalize:
            return self.normalized_slopes()[0]
        moves = (self.rate > 0) & (self.result.error != jnp.inf)
        entropy = jnp.where(moves, self.result.error + self.expect(self.excess), 0)
        return saturate(divide(-entropy, jnp.where(moves, self.rate, 1)))


@functools.partial(jax.jit, static_argnames=("formula", "normalize"))
def in_tiles(
    formula: Callable[[Gibbs], Array],
    candidates: Candidates,
    inv_temp: Array,
    normalize: bool = True,
) -> Array:
    """``formula(Gibbs(...))``, computed a tile at a time and differentiated over the batch."""

    def kernel(tile: Tile, inv_temp: Array) -> Array:
        return formula(Gibbs(tile.candidates, inv_temp, normalize, tile.layout))

    return evaluated_by(
        lambda c, x: c.map(kernel, x),
        lambda c, x: formula(Gibbs(c, x, normalize)),
        candidates,
        inv_temp,
    )


@functools.partial(_relax.defjvp, symbolic_zeros=True)
def _relax_jvp(
    normalize: bool,
    with_weights: bool,
    with_slope: bool,
    primals: tuple[Candidates, Array],
    tangents: tuple[Any, Any],
) -> tuple[Relaxation, Relaxation]:
    gibbs = Gibbs(*primals, normalize, with_slope=with_slope or is_moving(tangents[1]))
    candidates, result, tile = primals[0], gibbs.result, gibbs.tile
    d_costs, d_weights, d_inv_temp = tangents[0].costs, tangents[0].weights, tangents[1]
    side = 1 if normalize else -1  # The unnormalised soft-min lies below the minimum.
    zero, p = jnp.zeros_like(result.error), result.weights

    # Each list gathers terms of the tangent: of the error, of the value, and of mass·exp(−λδ)/Z.
    d_error, d_value, d_terms = [zero], [zero], [jnp.zeros_like(p)]
    if is_moving(d_inv_temp):
        by_inv_temp = evaluated_by(
            lambda _, found: found,
            lambda rows, _: Gibbs(rows[0], rows[1], normalize).error_by_inv_temp(),
            primals,
            result.slope,
        )
        d_error.append(by_inv_temp * d_inv_temp)
        d_value.append(candidates.signed(side * d_error[-1]))
        d_terms.append(jnp.where(gibbs.is_hard, 0, -p * gibbs.excess) * d_inv_temp)
    if isinstance(d_weights, LogWeights):
        if is_moving(d_weights.values):
            d_logs = tile.if_present(d_weights.values, 0)
            d_terms.append(p * d_logs)
            d_error.append(tile.layout.sum(gibbs.normalized_slopes()[1] * d_logs))
            d_value.append(candidates.signed(d_error[-1]))
    elif is_moving(d_weights):
        _, scale = jax.jvp(  # The mass is the weights times a constant.
            lambda w: Tile(dataclasses.replace(candidates, weights=w)).mass,
            (candidates.weights,),
            (jnp.ones_like(d_weights),),
        )
        d_weights = jnp.where(scale == 0, 0, d_weights)
        slope = gibbs.normalized_slopes()[1] * scale
        density = divide(exp(gibbs.exponent), result.partition) * scale
        d_terms.append(gibbs.capped(density, gibbs.ceiling) * d_weights)
        d_value.append(
            tile.layout.sum(candidates.signed(gibbs.capped(slope, gibbs.ceiling)) * d_weights)
        )
        # A threshold's derivative is this one times about λ², so it needs a lower cap.
        d_error.append(tile.layout.sum(gibbs.capped(slope, gibbs.ceiling**0.5) * d_weights))
    d_log_partition = tile.layout.sum(_add(d_terms))
    d_p = _add(d_terms) - p * d_log_partition
    if is_moving(d_costs):
        d_costs = jnp.where(gibbs.finite, d_costs, 0)
        d_value.append(tile.layout.sum(p * d_costs))
        by_costs = in_tiles(Gibbs.error_by_costs, *primals, normalize)
        d_above = candidates.signed(tile.layout.sum(by_costs * d_costs))
        d_error.append(side * d_above)
        d_log_partition -= gibbs.rate * d_above
        d_p -= candidates.signed(gibbs.rate) * p * centred(tile.layout, p, d_costs)

    tangent = Relaxation(_add(d_value), _add(d_error), zero)
    if not with_weights:
        return Relaxation(*result[:3]), tangent
    tangent = tangent._replace(partition=result.partition * d_log_partition, weights=d_p)
    if with_slope:
        return result, tangent._replace(slope=zero)
    return result._replace(slope=None), tangent


def centred(layout: Layout, p: Array, x: Array) -> Array:
    """x − Σ p·x. A second round removes the first's rounding, which swamps 1 − p for p near 1."""
    x -= layout.sum(p * x)
    return x - layout.sum(p * x)


def _add(terms: list[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


def finite_candidates(tile: Tile) -> Array:
    """The unmasked candidates of finite cost, zero weights included, in non-empty instances.

    All of an invalid instance counts, so that its gradient is NaN too.
    """
    finite = (jnp.isfinite(tile.gap) & ~tile.is_empty()) | jnp.isnan(tile.best)
    return finite if tile.candidates.where is None else finite & tile.candidates.where


@jax.jit
def finite_excess(candidates: Candidates, best: Array) -> Array:
    """δ at the `finite_candidates` and 0 elsewhere, with the derivative of ρ − min ρ."""
    return keep_rule(_excess, candidates, best)


@jax.custom_jvp
def _excess(candidates: Candidates, best: Array) -> Array:
    tile = Tile(candidates, best=best)
    return jnp.where(finite_candidates(tile), tile.gap, 0)


@functools.partial(_excess.defjvp, symbolic_zeros=True)
def _excess_jvp(
    primals: tuple[Candidates, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    excess, d_costs = finite_excess(*primals), tangents[0].costs
    if not is_moving(d_costs):
        return excess, jnp.zeros_like(excess)
    return excess, _excess_tangent(Tile(primals[0], best=primals[1]), d_costs)


def _excess_tangent(tile: Tile, d_costs: Array) -> Array:
    """dδ = dρ − d(min ρ)."""
    finite = finite_candidates(tile)
    d_costs = tile.candidates.signed(jnp.where(finite, d_costs, 0))
    share, alone = tie_shares(tile, totals=tile.candidates.map(_tie_totals))
    # A lone minimiser's excess is constant. Saying so spares reverse mode the difference p − 1.
    return jnp.where(finite & ~alone, d_costs - tile.layout.sum(share * d_costs), 0)


def _tied_mass(tile: Tile, level: Array | float) -> Array:
    tied = finite_candidates(tile) & (tile.gap == level)
    if tile.in_logs:  # Only the ratios matter, and the masses themselves may underflow.
        tile = Tile(dataclasses.replace(tile.candidates, where=tied), tile.layout)
    return lax.stop_gradient(tile.weighted(tied.astype(tile.dtype)))


def _tie_totals(tile: Tile, level: Array | float = 0) -> tuple[Array, Array]:
    """The mass and the number of the candidates whose excess is `level`."""
    mass = _tied_mass(tile, level)
    total = tile.layout.sum(mass)
    return total, total if tile.candidates.weights is None else tile.layout.sum(jnp.sign(mass))


def tie_shares(
    tile: Tile, level: Array | float = 0, totals: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Each candidate's share of the derivative of the excess `level`, and whether it has it all."""
    mass, (total, number) = _tied_mass(tile, level), totals or _tie_totals(tile, level)
    return divide(mass, jnp.where(total > 0, total, 1)), (mass > 0) & (number == 1)


def divergence_terms(u: Array, p: Array, w: Array | float) -> Array:
    """p·u − p + w for u = log(p/w). These sum to the KL, and none is negative."""
    direct = jnp.where(p == 0, 0, p * (u - 1)) + w
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, w * u * u * psi(u), direct)


def psi(u: Array) -> Array:
    """ψ(u) = (u·exp(u) − exp(u) + 1)/u², by its series."""
    terms = 16 if u.dtype == jnp.float64 else 9
    series = [(k + 1) / math.factorial(k + 2) for k in range(terms)]
    return horner(series, u)
