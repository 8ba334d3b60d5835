"""The derivative of a root, by the implicit function theorem and never through the solver."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import divide
from jsoftmin._base.autodiff import is_moving, keep_rule, partial_jvp, saturate

Function: TypeAlias = Callable[[Any, Array], Array]


def as_root(function: Function, operands: Any, tol: Array, root: Array) -> Array:
    """`root`, with the derivatives that ``function(operands, root) = tol`` implies.

    Each entry of the function depends on its own entry of the root alone. A root of 0 or +inf has
    derivative 0, and the function is then differentiated at +inf, where it must be finite.
    """
    return keep_rule(functools.partial(_as_root, function), operands, tol, root)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_root(function: Function, operands: Any, tol: Array, root: Array) -> Array:
    return root


@functools.partial(_as_root.defjvp, symbolic_zeros=True)
def _as_root_jvp(
    function: Function, primals: tuple[Any, Array, Array], tangents: tuple[Any, Any, Any]
) -> tuple[Array, Array]:
    operands, root = primals[0], as_root(function, *primals)
    d_operands, d_tol, _ = tangents
    flat = (root == 0) | (root == jnp.inf)
    at = jnp.where(flat, jnp.inf, root)
    step = lax.stop_gradient(jnp.minimum(at, 1))  # A slope for a unit step overflows at tiny λ.
    _, slope = jax.jvp(lambda x: function(operands, x), (at,), (step,))
    _, d_value = partial_jvp(lambda x: function(x, at), (operands,), (d_operands,))
    flat |= (slope == 0) & (step < 2.0**-100)  # The true root is too small for the type to hold.
    d_gap = (d_tol if is_moving(d_tol) else 0) - d_value
    return root, d_gap * jnp.where(flat, 0, saturate(divide(step, jnp.where(flat, 1, slope))))
