"""Running sums in twice the working precision. A sum's derivative rides on its `value`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._base.autodiff import keep_rule


class Sum(NamedTuple):
    """The number `value` + `residual`, where `value` is its nearest float."""

    value: Array
    residual: Array


def total(start: Sum, terms: Array) -> Sum:
    """`start` plus all the terms along the first axis."""
    return keep_rule(_total, start, terms)


def prefixes(start: Sum, terms: Array) -> tuple[Sum, Sum]:
    """The sum before each term along the first axis, and the sum after the last."""
    return keep_rule(_prefixes, start, terms)


@jax.custom_jvp
def _total(start: Sum, terms: Array) -> Sum:
    values = jnp.concatenate([start.value[None], terms])
    residuals = jnp.concatenate([start.residual[None], jnp.zeros_like(terms)])
    zero = jnp.zeros((), terms.dtype)
    # One reduction yields both halves. As two fusions, each would recompute the terms, and a
    # term that FMA rounds differently in the two would cost a whole ulp of the sum.
    return lax.reduce(Sum(values, residuals), Sum(zero, zero), _add, (0,))


@_total.defjvp
def _total_jvp(primals: tuple[Sum, Array], tangents: tuple[Sum, Array]) -> tuple[Sum, Sum]:
    d_start, d_terms = tangents
    return total(*primals), _exact(d_start.value + d_start.residual + d_terms.sum(0))


@jax.custom_jvp
def _prefixes(start: Sum, terms: Array) -> tuple[Sum, Sum]:
    # Blocks side by side take 2√n sequential steps in place of n. XLA would inline a loop of
    # one step, and recompute its terms.
    count, shape = len(terms), terms.shape[1:]
    length = max(2, math.isqrt(count))
    blocks = math.ceil(count / length)
    padded = jnp.pad(terms, [(0, blocks * length - count)] + [(0, 0)] * len(shape))
    columns = padded.reshape(blocks, length, *shape).swapaxes(0, 1)
    totals, within = lax.scan(
        lambda so_far, column: (_add(so_far, _exact(column)), so_far),
        _exact(jnp.zeros_like(columns[0])),
        columns,
    )
    start = _add(start, _exact(jnp.zeros_like(terms).sum(0)))  # The carry takes the terms' type.
    end, offsets = lax.scan(lambda so_far, block: (_add(so_far, block), so_far), start, totals)
    before = _add(Sum(offsets.value[None], offsets.residual[None]), within)
    return Sum(*(x.swapaxes(0, 1).reshape(padded.shape)[:count] for x in before)), end


@_prefixes.defjvp
def _prefixes_jvp(
    primals: tuple[Sum, Array], tangents: tuple[Sum, Array]
) -> tuple[tuple[Sum, Sum], tuple[Sum, Sum]]:
    d_start, d_terms = tangents
    d_sums = jnp.cumsum(jnp.concatenate([(d_start.value + d_start.residual)[None], d_terms]), 0)
    return prefixes(*primals), (_exact(d_sums[:-1]), _exact(d_sums[-1]))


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
