"""Running sums in twice the working precision. A sum's derivative rides on its `value`."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._base.arrays import reduce_jointly
from jsoftmin._base.autodiff import keep_rule


class Sum(NamedTuple):
    """The number `value` + `residual`, where `value` is its nearest float."""

    value: Array
    residual: Array


def total(start: Sum, terms: Array) -> Sum:
    """`start` plus all the terms along the first axis."""
    return keep_rule(_total, start, terms)


def from_leader(sums: Sum, counts: Array, maximize: bool) -> tuple[Array, Array]:
    """The best finite sum that `counts` on the last axis, or 0, and each sum less that constant."""
    worst, best = (-jnp.inf, jnp.max) if maximize else (jnp.inf, jnp.min)
    leader = best(jnp.where(counts, lax.stop_gradient(sums.value), worst), -1, keepdims=True)
    leader = jnp.where(jnp.isfinite(leader), leader, 0)
    return leader, (sums.value - leader) + sums.residual


def prefixes(start: Sum, terms: Array, counts: Array, maximize: bool) -> tuple[Array, Sum]:
    """The sums before each term on the first axis, `from_leader`, and the sum after the last."""
    return keep_rule(functools.partial(_prefixes, maximize), start, terms, counts)


@jax.custom_jvp
def _total(start: Sum, terms: Array) -> Sum:
    values = jnp.concatenate([start.value[None], terms])
    residuals = jnp.concatenate([start.residual[None], jnp.zeros_like(terms)])
    zero = jnp.zeros((), terms.dtype)
    # One reduction yields both halves. As two fusions, each would recompute the terms, and a
    # term that FMA rounds differently in the two would cost a whole ulp of the sum.
    return reduce_jointly(Sum(values, residuals), Sum(zero, zero), _add, 0)


@_total.defjvp
def _total_jvp(primals: tuple[Sum, Array], tangents: tuple[Sum, Array]) -> tuple[Sum, Sum]:
    d_start, d_terms = tangents
    return total(*primals), _exact(d_start.value + d_start.residual + d_terms.sum(0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _prefixes(maximize: bool, start: Sum, terms: Array, counts: Array) -> tuple[Array, Sum]:
    # Blocks side by side take 3√n sequential steps in place of n. XLA would inline a loop of
    # one step, and recompute its terms.
    count, shape = len(terms), terms.shape[1:]
    length = max(2, math.isqrt(count))
    padded = jnp.pad(terms, [(0, -count % length)] + [(0, 0)] * len(shape))
    blocks = padded.reshape(len(padded) // length, length, *shape)

    def add_column(i: Array, so_far: Sum) -> Sum:
        column = lax.dynamic_index_in_dim(blocks, i, 1, False, allow_negative_indices=False)
        value, error = _two_sum(so_far.value, column)
        return Sum(value, so_far.residual + error)

    def record(i: Array, state: tuple[Array, Sum]) -> tuple[Array, Sum]:
        before, so_far = state
        _, behind = from_leader(so_far, counts[None], maximize)
        before = lax.dynamic_update_index_in_dim(before, behind, i, 1, allow_negative_indices=False)
        return before, add_column(i, so_far)

    totals = lax.fori_loop(0, length, add_column, _exact(jnp.zeros_like(blocks[:, 0])))
    start = _add(start, _exact(jnp.zeros_like(terms).sum(0)))  # The carry takes the terms' type.
    end, offsets = lax.scan(lambda so_far, block: (_add(so_far, block), so_far), start, totals)
    before, _ = lax.fori_loop(0, length, record, (jnp.zeros_like(blocks), offsets))
    return before.reshape(padded.shape)[:count], end


@_prefixes.defjvp
def _prefixes_jvp(maximize: bool, primals: Any, tangents: Any) -> tuple[Any, tuple[Array, Sum]]:
    (start, terms, counts), (d_start, d_terms, _) = primals, tangents
    d_sums = jnp.cumsum(jnp.concatenate([(d_start.value + d_start.residual)[None], d_terms]), 0)
    return prefixes(start, terms, counts, maximize), (d_sums[:-1], _exact(d_sums[-1]))


def _exact(x: Array) -> Sum:
    return Sum(x, jnp.zeros_like(x))


def _add(a: Sum, b: Sum) -> Sum:
    rounded, error = _two_sum(a.value, b.value)
    return _two_sum(rounded, error + (a.residual + b.residual))


def _two_sum(a: Array, b: Array) -> Sum:
    # Dekker's form, not Knuth's: behind these selects XLA finds no constant to reassociate and
    # no product to contract, either of which would erase the error.
    ordered = jnp.abs(a) >= jnp.abs(b)
    large, small = jnp.where(ordered, a, b), jnp.where(ordered, b, a)
    rounded = large + small
    return Sum(rounded, jnp.where(jnp.isfinite(rounded), small - (rounded - large), 0))
