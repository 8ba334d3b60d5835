"""The Gibbs weights or their logarithms alone, which need less than `Gibbs` computes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import exp
from jsoftmin._base.autodiff import is_moving, keep_rule, partial_jvp
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import Gibbs, centred, finite_excess
from jsoftmin._softmin.partition import weights_of_tile
from jsoftmin._softmin.prior import LogWeights


@functools.partial(jax.jit, static_argnums=2)
def weights_of(candidates: Candidates, inv_temp: Array, log: bool = False) -> Array:
    """The differentiable weights p, or log p."""
    if isinstance(candidates.weights, LogWeights):
        return _from_gibbs(log, candidates, inv_temp)
    return keep_rule(functools.partial(_weights, log), candidates, inv_temp)


def _from_gibbs(log: bool, candidates: Candidates, inv_temp: Array) -> Array:
    gibbs = Gibbs(candidates, inv_temp)
    return gibbs.log_weights() if log else gibbs.result.weights


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weights(log: bool, candidates: Candidates, inv_temp: Array) -> Array:
    work = {"has_temporaries": False, "output_is_elementwise": True, "branches": False}
    return candidates.map(functools.partial(weights_of_tile, as_logs=log), inv_temp, **work)


@functools.partial(_weights.defjvp, symbolic_zeros=True)
def _weights_jvp(
    log: bool, primals: tuple[Candidates, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    """d log p is −λ·dρ − δ·dλ, less its mean under p."""
    if is_moving(tangents[0].weights):
        return partial_jvp(functools.partial(_from_gibbs, log), primals, tangents)
    (candidates, inv_temp), d_costs, d_inv_temp = primals, tangents[0].costs, tangents[1]
    p = result = weights_of(*primals, log)
    counts = result != (-jnp.inf if log else 0)
    if log:
        p = exp(result) if candidates.weights is None else weights_of(*primals)
    if candidates.weights is not None:  # A zero weight still has a second derivative.
        counts |= jnp.isfinite(candidates.costs)
    if candidates.where is not None:
        counts &= candidates.where

    is_hard, layout, tangent = inv_temp == jnp.inf, candidates.layout, jnp.zeros_like(p)
    scale = 1 if log else p
    if is_moving(d_costs):
        rate = candidates.signed(jnp.where(is_hard, 0, inv_temp))
        tangent -= rate * scale * centred(layout, p, jnp.where(counts, d_costs, 0))
    if is_moving(d_inv_temp):
        excess = finite_excess(candidates, Tile(lax.stop_gradient(candidates)).best)
        excess = jnp.where(is_hard, 0, excess)
        tangent -= scale * (excess - layout.sum(p * excess)) * d_inv_temp
    return result, jnp.where(result == -jnp.inf, 0, tangent) if log else tangent
