"""Iterates a monotone map until rounding stops it, and solves linear systems in that way."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._base.checks import MAX_COUNT

# Rounding can leave the iterates circling for ever. Once it may have, they are allowed only to
# rise, and then only to fall. Each of those phases must end, with every entry on its own scale.
_FREE, _RISING, _FALLING, _SETTLED = range(4)


class _Iterate(NamedTuple):
    point: Array
    num_steps: Array
    phase: Array
    largest_move: Array


def distance(a: Array, b: Array) -> Array:
    """|a − b|, which is 0 between equal infinities."""
    return jnp.where(a == b, 0, jnp.abs(a - b))


def iterate(
    step: Callable[[Array], Array], start: Array, max_steps: Array | int = MAX_COUNT
) -> tuple[Array, Array, Array]:
    """The last point, the number of steps, and whether it settled. One NaN spoils all entries."""
    eps = float(jnp.finfo(start.dtype).eps)

    def advance(last: _Iterate) -> _Iterate:
        point, num_steps = step(last.point), last.num_steps + 1
        is_held = jnp.where(last.phase == _RISING, point < last.point, point > last.point)
        point = jnp.where(is_held & (last.phase != _FREE), last.point, point)
        moves, ulp = distance(point, last.point), jnp.where(jnp.isinf(point), 0, eps * abs(point))
        move, is_still = moves.max(), (moves <= ulp).all()
        may_circle = (move >= last.largest_move) & (move / num_steps.astype(move.dtype) < ulp.max())
        if_free = jnp.where(is_still, _SETTLED, may_circle.astype(jnp.int32))
        phase = jnp.where(last.phase == _FREE, if_free, last.phase + is_still.astype(jnp.int32))
        return _Iterate(point, num_steps, phase, move)

    def goes_on(last: _Iterate) -> Array:
        return (
            (last.phase != _SETTLED) & ~jnp.isnan(last.point).any() & (last.num_steps < max_steps)
        )

    zero = jnp.zeros_like(start).sum()
    count = zero.astype(jnp.int32)
    last = lax.while_loop(goes_on, advance, _Iterate(start, count, count, zero + jnp.inf))
    is_bad = jnp.isnan(last.point).any()
    return jnp.where(is_bad, jnp.nan, last.point), last.num_steps, last.phase == _SETTLED


def accumulate(linear: Callable[[Array], Array], source: Array, max_steps: Array) -> Array:
    """Solves x = source + linear(x), or gives NaN. Its derivatives and transpose are solves too."""

    def solver(apply: Callable[[Array], Array]) -> Callable[..., Array]:
        def solve(_: object, b: Array) -> Array:
            x, _, is_settled = iterate(lambda x: b + apply(x), b, max_steps)
            return jnp.where(is_settled, x, jnp.nan)

        return solve

    def transposed(y: Array) -> Array:
        return jax.linear_transpose(linear, y)(y)[0]

    return lax.custom_linear_solve(
        lambda x: x - linear(x), source, solver(linear), solver(transposed)
    )
