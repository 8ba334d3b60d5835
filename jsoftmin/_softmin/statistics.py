"""Differentiable statistics of the Gibbs distribution, one value an instance."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, expm1, log, log1p
from jsoftmin._base.autodiff import evaluated_by
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import Gibbs, relax


def regret(gibbs: Gibbs) -> Array:
    """G = Σ p·δ."""
    if gibbs.tile.in_logs:
        return gibbs.expect(gibbs.excess)
    # Dividing last keeps the result exact at λ = 0 if the mean excess is a whole number.
    total = gibbs.tile.sum(exp(gibbs.exponent) * gibbs.tile.if_present(gibbs.excess, 0))
    mean = divide(total, gibbs.result.partition)
    return jnp.where(total < jnp.inf, mean, gibbs.expect(gibbs.excess))


def divergence(gibbs: Gibbs) -> Array:
    """KL(p‖w) = −λ²·∂E/∂λ."""
    # The costs λδ have the same Gibbs weights at λ = 1, where no λ² can overflow or vanish.
    scaled = dataclasses.replace(
        gibbs.tile.candidates, costs=-gibbs.exponent, maximize=False, stored_as=None
    )
    slope, _ = Gibbs(scaled, jnp.ones_like(gibbs.rate)).normalized_slopes()
    return jnp.abs(-slope)  # No −0, and unlike a select it keeps the curvature at λ = 0.


def relative_sample_size(gibbs: Gibbs) -> Array:
    """1/Σ(p²/w), from the mean and variance of exp(−λδ), which have no p/w to overflow."""
    if gibbs.tile.in_logs:
        return _relative_sample_size_in_logs(gibbs)
    # A zero weight may lie far below the minimum.
    terms = exp(jnp.minimum(gibbs.exponent, math.log(gibbs.ceiling) / 2))
    mean = gibbs.tile.mean(terms)
    scale = jnp.where(mean == 0, 1, mean)
    return divide(mean, scale + divide(gibbs.tile.mean((terms - mean) ** 2), scale))


def _relative_sample_size_in_logs(gibbs: Gibbs) -> Array:
    """1/(1 + Σ w·expm1(u)²) for u = log(p/w). Where u > 0, a term is (p²/w)·expm1(−u)²."""
    tile, u = gibbs.tile, gibbs.log_density
    log_sizes = jnp.where(u > 0, gibbs.log_weights() + u, tile.log_mass - log(tile.total))
    shift = jnp.maximum(tile.finite_max(log_sizes), 0)
    terms = exp(log_sizes - shift) * expm1(jnp.where(u > 0, -u, u)) ** 2
    size = divide(exp(-shift), exp(-shift) + tile.layout.sum(terms))
    return jnp.where(tile.is_empty(), 0, size)


def entropy(gibbs: Gibbs) -> Array:
    """−Σ p·log p."""
    p, log_p, row_sum = gibbs.result.weights, gibbs.log_weights(), gibbs.tile.layout.sum
    # The logarithm of a weight near 1 is lost to rounding, so take it from the sum of the others.
    dominant = p > 0.75
    others = row_sum(jnp.where(dominant, 0, p))
    log_p = jnp.where(dominant, log1p(-jnp.where(others < 0.5, others, 0)), log_p)
    return row_sum(p * jnp.where(p == 0, 0, -log_p))


def spread(candidates: Candidates) -> Array:
    """The mean excess under the prior renormalised over the finite costs."""

    def formula(c: Candidates) -> Array:
        return relax(c.finite_only(), c.per_instance(jnp.zeros(()))).error

    def kernel(tile: Tile) -> Array:
        mean = tile.finite_only().mean_excess()
        return jnp.where(tile.is_invalid(mean), jnp.nan, mean)

    return evaluated_by(lambda c: c.map(kernel), formula, candidates)
