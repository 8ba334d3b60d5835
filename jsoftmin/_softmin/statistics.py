"""Differentiable statistics of the Gibbs distribution, one value an instance.

Their formulas have no select between two sums, so a CPU takes them all while a row is in cache.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, expm1, log, log1p, ratio
from jsoftmin._backend.layout import Layout
from jsoftmin._base.autodiff import evaluated_by
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import Gibbs, divergence_terms, in_tiles, relax
from jsoftmin._softmin.partition import _exponent, _flushed, relax_tile

Statistic = Callable[[Candidates, Array], Array]


class Draw(NamedTuple):
    """The Gibbs weights, and what a draw from them may give: finite even where a weight is 0."""

    tile: Tile
    weights: Array
    surprise: Array  # −log p, with all its digits even where p is near 1.
    excess: Array
    offset: Array  # The excess, with the derivative of the cost alone.

    @classmethod
    def of(cls, gibbs: Gibbs) -> "Draw":
        """With derivatives."""
        tile, p = gibbs.tile, gibbs.result.weights
        offset = jnp.where(gibbs.finite, tile.candidates.costs - tile.best, 0)
        others = tile.layout.sum(jnp.where(p > 0.75, 0, p))
        log_p = jnp.where(p > 0.75, log1p(-jnp.where(others < 0.5, others, 0)), gibbs.log_weights())
        return cls(
            tile, p, jnp.where(p == 0, 0, -log_p), gibbs.excess, tile.candidates.signed(offset)
        )

    @classmethod
    def in_kernel(cls, tile: Tile, inv_temp: Array) -> "Draw":
        """Without derivatives, and so without their guards."""
        if tile.candidates.weights is not None:
            return cls.of(Gibbs(tile.candidates, inv_temp, layout=tile.layout))
        tile, info = tile.with_absent_as_infinite(), jnp.finfo(tile.dtype)
        exponent, excess = _exponent(tile, _flushed(inv_temp)), jnp.minimum(tile.gap, info.max)
        terms, row_sum = exp(exponent), tile.layout.inner_sum
        partition = jnp.maximum(row_sum(terms), 1)
        below_one = row_sum(terms - jnp.floor(terms))  # All but the minimisers' terms.
        log_partition = log1p(below_one + (jnp.round(partition - below_one) - 1))
        surprise = log_partition - jnp.maximum(exponent, -info.max)
        return cls(tile, divide(terms, partition), surprise, excess, excess)

    def total(self, x: Array, y: Array) -> Array:
        """Σ x·y, if no term is negative. The abs does what `Layout.dot` does, at a lower cost."""
        return self.tile.layout.sum(jnp.abs(x * y))


def _or_nan(tile: Tile, value: Array, inv_temp: Array | int = 0) -> Array:
    return jnp.where(~tile.is_invalid(value) & (inv_temp >= 0), value, jnp.nan)


def _spread(tile: Tile) -> Array:
    mean = tile.mean_excess()
    finite = tile.only_if(mean == jnp.inf, lambda tile: tile.finite_only().mean_excess())
    return _or_nan(tile, jnp.where(mean == jnp.inf, finite, mean))


def spread(candidates: Candidates) -> Array:
    """The mean excess under the prior renormalised over the finite costs."""

    def formula(c: Candidates) -> Array:
        return relax(c.finite_only(), c.per_instance(jnp.zeros(()))).error

    return evaluated_by(lambda c: c.map(_spread, has_temporaries=False), formula, candidates)


def _statistic(formula: Callable[[Draw], Array], at_zero: Any = None) -> Statistic:
    """A formula as a function of candidates and λ, which is NaN for an invalid instance."""

    def kernel(tile: Tile, inv_temp: Array) -> Array:
        value = formula(draw := Draw.in_kernel(tile, inv_temp))
        if at_zero and not tile.in_logs:
            value = jnp.where(inv_temp == 0, draw.tile.only_if(inv_temp == 0, at_zero), value)
        return _or_nan(draw.tile, value, inv_temp)

    def fast(c: Candidates, inv_temp: Array) -> Array:
        return c.map(kernel, inv_temp, has_temporaries=c.weights is not None)

    return jax.jit(
        functools.partial(evaluated_by, fast, lambda c, x: formula(Draw.of(Gibbs(c, x))))
    )


# G = Σ p·δ. At λ = 0 it is the `spread` to the last digit, which decides whether Λ is 0.
regret = _statistic(lambda draw: draw.total(draw.weights, draw.excess), at_zero=_spread)
entropy = _statistic(lambda draw: draw.total(draw.weights, draw.surprise))


@_statistic
def mean_cost(draw: Draw) -> Array:
    """Σ p·ρ."""
    return draw.tile.best + draw.tile.candidates.signed(draw.total(draw.weights, draw.offset))


@_statistic
def variance(draw: Draw) -> Array:
    """Σ p·(δ − G)². The weight goes first: the square of a far cost may overflow on its own."""
    centred = draw.excess - draw.tile.layout.inner_sum(jnp.abs(draw.weights * draw.excess))
    return draw.total(draw.weights * centred, centred)


@_statistic
def sample_size(draw: Draw) -> Array:
    """1/Σ p²."""
    squares = draw.total(draw.weights, draw.weights)
    return ratio(jnp.sign(squares), squares)


@_statistic
def _uniform_sample_share(draw: Draw) -> Array:
    tile, deviations = draw.tile, draw.weights * draw.tile.total - 1
    return divide(1 - tile.is_empty().astype(tile.dtype), 1 + tile.mean(jnp.abs(deviations**2)))


def relative_sample_size(candidates: Candidates, inv_temp: Array) -> Array:
    """1/Σ(p²/w), from the mean and variance of the terms. A prior could make p/w overflow."""
    if candidates.weights is None:
        return _uniform_sample_share(candidates, inv_temp)
    return in_tiles(_sample_share, candidates, inv_temp)


def _sample_share(gibbs: Gibbs) -> Array:
    if gibbs.tile.in_logs:
        return _sample_share_in_logs(gibbs)
    # A zero weight may lie far below the minimum.
    terms = exp(jnp.minimum(gibbs.exponent, math.log(gibbs.ceiling) / 2))
    mean = gibbs.tile.mean(terms)
    scale = jnp.where(mean == 0, 1, mean)
    return divide(mean, scale + divide(gibbs.tile.mean((terms - mean) ** 2), scale))


def _sample_share_in_logs(gibbs: Gibbs) -> Array:
    """1/(1 + Σ w·expm1(u)²) for u = log(p/w). Where u > 0, a term is (p²/w)·expm1(−u)²."""
    tile, u = gibbs.tile, gibbs.log_density
    log_sizes = jnp.where(u > 0, gibbs.log_weights() + u, tile.log_mass - log(tile.total))
    shift = jnp.maximum(tile.finite_max(log_sizes), 0)
    terms = exp(log_sizes - shift) * expm1(jnp.where(u > 0, -u, u)) ** 2
    size = divide(exp(-shift), exp(-shift) + tile.layout.sum(terms))
    return jnp.where(tile.is_empty(), 0, size)


@jax.jit
def divergence(candidates: Candidates, inv_temp: Array) -> Array:
    """KL(p‖w) = −λ²·∂E/∂λ."""

    def scaled(c: Candidates, exponent: Array) -> Candidates:
        # The costs λδ have the same Gibbs weights at λ = 1, where no λ² can overflow or vanish.
        return dataclasses.replace(c, costs=-exponent, maximize=False, stored_as=None)

    def from_slope(c: Candidates, inv_temp: Array, layout: Layout | None = None) -> Array:
        rows = scaled(c, Gibbs(c, inv_temp, layout=layout).exponent)
        slope = Gibbs(rows, jnp.ones_like(inv_temp), layout=layout).error_by_inv_temp()
        return jnp.abs(-slope)  # No −0, and unlike a select it keeps the curvature at λ = 0.

    def kernel(tile: Tile, inv_temp: Array) -> Array:
        if tile.candidates.weights is not None:  # One weight may dominate, which takes more care.
            return from_slope(tile.candidates, inv_temp, tile.layout)
        tile = tile.with_absent_as_infinite()
        exponent = _exponent(tile, _flushed(inv_temp))
        rows = Tile(scaled(tile.candidates, exponent), tile.layout, jnp.zeros_like(tile.best))
        nats = relax_tile(rows, jnp.ones_like(inv_temp)).error
        u = exponent + jnp.where(tile.is_empty(), 0, nats)
        value = tile.mean(divergence_terms(u, exp(u), 1))
        return _or_nan(tile, jnp.where(tile.is_empty() & (value >= 0), 0, value), inv_temp)

    return evaluated_by(lambda c, x: c.map(kernel, x), from_slope, candidates, inv_temp)
