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
from jsoftmin._softmin.gibbs import SERIES_RADIUS, Gibbs, in_tiles, psi, relax
from jsoftmin._softmin.partition import _exponent, _flushed, relax_tile
from jsoftmin._softmin.prior import LogWeights

Statistic = Callable[[Candidates, Array], Array]


class Draw(NamedTuple):
    """The Gibbs weights, and what a draw from them may give: finite even where a weight is 0.

    `offset` equals `excess`, but has the derivative of the cost alone.
    """

    tile: Tile
    weights: Array
    log_weights: Array
    exponent: Array
    excess: Array
    offset: Array

    @classmethod
    def of(cls, gibbs: Gibbs) -> "Draw":
        """With derivatives."""
        tile, p = gibbs.tile, gibbs.result.weights
        log_p = jnp.where(p == 0, 0, gibbs.log_weights())
        offset = jnp.where(gibbs.finite, tile.candidates.costs - tile.best, 0)
        # A zero weight may lie far below the minimum.
        exponent = jnp.minimum(gibbs.exponent, math.log(gibbs.ceiling) / 2)
        return cls(tile, p, log_p, exponent, gibbs.excess, tile.candidates.signed(offset))

    @classmethod
    def in_kernel(cls, tile: Tile, inv_temp: Array) -> "Draw":
        """Without derivatives, and so without their guards."""
        if tile.in_logs:
            return cls.of(Gibbs(tile.candidates, inv_temp, layout=tile.layout))
        tile, info = tile.with_absent_as_infinite(), jnp.finfo(tile.dtype)
        exponent, excess = _exponent(tile, _flushed(inv_temp)), jnp.minimum(tile.gap, info.max)
        has_prior, terms = tile.candidates.weights is not None, exp(exponent)
        partition = tile.sum(terms) if has_prior else tile.layout.inner_sum(terms)
        partition = jnp.maximum(partition, info.tiny)
        log_p = jnp.maximum(exponent + tile.log_mass if has_prior else exponent, -info.max)
        p = divide(tile.weighted(terms) if has_prior else terms, partition)
        return cls(tile, p, log_p - log(partition), exponent, excess, excess)

    def expect(self, x: Array) -> Array:
        """Σ p·x, for x ≥ 0."""
        return self.tile.layout.sum(_product(self.weights, x))


def _product(x: Array, y: Array) -> Array:
    """x·y, if that is not negative. The abs does what `Layout.dot` does, at a lower cost."""
    return jnp.abs(x * y)


def _spread(tile: Tile) -> Array:
    mean = tile.mean_excess()
    finite = tile.only_if(mean == jnp.inf, lambda tile: tile.finite_only().mean_excess())
    mean = jnp.where(mean == jnp.inf, finite, mean)
    return jnp.where(tile.is_invalid(mean), jnp.nan, mean)


def _statistic(formula: Callable[[Draw], Array], at_zero: Any = None) -> Statistic:
    """A formula as a function of candidates and λ, which is NaN for an invalid instance."""

    def kernel(tile: Tile, inv_temp: Array) -> Array:
        draw = Draw.in_kernel(tile, inv_temp)
        value = formula(draw)
        if at_zero and not tile.in_logs:
            exact = draw.tile.only_if(inv_temp == 0, at_zero)
            value = jnp.where(inv_temp == 0, exact, value)
        return jnp.where(draw.tile.is_invalid(value) | ~(inv_temp >= 0), jnp.nan, value)

    def fast(candidates: Candidates, inv_temp: Array) -> Array:
        return candidates.map(kernel, inv_temp, has_temporaries=candidates.weights is not None)

    return jax.jit(
        functools.partial(evaluated_by, fast, lambda c, x: formula(Draw.of(Gibbs(c, x))))
    )


@functools.partial(_statistic, at_zero=_spread)
def regret(draw: Draw) -> Array:
    """G = Σ p·δ. At λ = 0 it is the `spread` to the last digit, which decides whether Λ is 0."""
    return draw.expect(draw.excess)


@_statistic
def mean_cost(draw: Draw) -> Array:
    """Σ p·ρ."""
    return draw.tile.best + draw.tile.candidates.signed(draw.expect(draw.offset))


@_statistic
def variance(draw: Draw) -> Array:
    """Σ p·(δ − G)²."""
    layout, p = draw.tile.layout, draw.weights
    centred = draw.excess - layout.inner_sum(_product(p, draw.excess))
    return layout.sum(_product(p * centred, centred))  # A far cost's square may overflow.


@_statistic
def entropy(draw: Draw) -> Array:
    """−Σ p·log p."""
    layout, p = draw.tile.layout, draw.weights
    # The logarithm of a weight near 1 is lost to rounding, so take it from the sum of the others.
    is_dominant = jnp.floor(p + 0.25)
    others = _product(p, 1 - is_dominant)
    surprise = -log1p(-jnp.minimum(layout.inner_sum(others), 0.5))
    return layout.sum(p * is_dominant * surprise - others * draw.log_weights)


@_statistic
def sample_size(draw: Draw) -> Array:
    """1/Σ p²."""
    squares = draw.expect(draw.weights)
    return ratio(jnp.sign(squares), squares)


def relative_sample_size(candidates: Candidates, inv_temp: Array) -> Array:
    """1/Σ(p²/w)."""
    if isinstance(candidates.weights, LogWeights):
        return in_tiles(_relative_sample_size_in_logs, candidates, inv_temp)
    return _relative_sample_size(candidates, inv_temp)


@_statistic
def _relative_sample_size(draw: Draw) -> Array:
    """From the mean and variance of exp(−λδ), which have no p/w to overflow."""
    tile, terms = draw.tile, exp(draw.exponent)
    if tile.candidates.weights is None:  # Scaled to a mean of 1, which takes no sum of its own.
        terms, mean = draw.weights * tile.total, (~tile.is_empty()).astype(tile.dtype)
        return divide(mean, 1 + tile.mean(_product(terms - 1, terms - 1)))
    mean = tile.mean(terms)
    scale = jnp.where(mean == 0, 1, mean)
    return divide(mean, scale + divide(tile.mean((terms - mean) ** 2), scale))


def _relative_sample_size_in_logs(gibbs: Gibbs) -> Array:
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
        u = exponent + relax_tile(rows, jnp.ones_like(inv_temp)).error
        value = tile.mean(divergence_terms(u, exp(u), 1))
        is_invalid = tile.is_invalid(tile.layout.sum(jnp.abs(tile.candidates.costs)))
        value = jnp.where(tile.is_empty(), 0, value)
        return jnp.where(is_invalid | ~(inv_temp >= 0), jnp.nan, value)

    return evaluated_by(lambda c, x: c.map(kernel, x), from_slope, candidates, inv_temp)


def divergence_terms(u: Array, p: Array, w: Array | float) -> Array:
    """p·u − p + w for u = log(p/w). These sum to the KL, and none is negative."""
    direct = jnp.where(p == 0, 0, p * (u - 1)) + w
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, w * u * u * psi(u), direct)


def spread(candidates: Candidates) -> Array:
    """The mean excess under the prior renormalised over the finite costs."""

    def formula(c: Candidates) -> Array:
        return relax(c.finite_only(), c.per_instance(jnp.zeros(()))).error

    return evaluated_by(lambda c: c.map(_spread, has_temporaries=False), formula, candidates)
