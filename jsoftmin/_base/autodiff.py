"""Helpers for custom derivative rules."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")


def keep_rule(function: Callable[..., T], *arguments: Any, recompute: bool = False) -> T:
    """Calls a `custom_jvp` function so that its rule also serves the second derivative.

    JAX 0.10 inlines such a call while it differentiates a scan, and silently loses the rule. It
    leaves a checkpoint whole, and this one recomputes nothing unless asked to.
    """
    policy = None if recompute else jax.checkpoint_policies.everything_saveable
    return jax.checkpoint(function, prevent_cse=False, policy=policy)(*arguments)


def evaluated_by(
    fast: Callable[..., Array],
    formula: Callable[..., Array],
    *arguments: Any,
    recompute: bool = False,
) -> Array:
    """The value of `fast`, with the derivatives of an equal `formula`.

    Pass `recompute` if the formula has checkpoints of its own, which would else be overridden.
    """
    function = functools.partial(_evaluated_by, fast, formula, recompute)
    return keep_rule(function, arguments, recompute=recompute)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _evaluated_by(fast: Any, formula: Any, recompute: bool, arguments: tuple[Any, ...]) -> Array:
    return fast(*arguments)


@functools.partial(_evaluated_by.defjvp, symbolic_zeros=True)
def _evaluated_by_jvp(
    fast: Any, formula: Any, recompute: bool, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    _, tangent = partial_jvp(formula, primals[0], tangents[0])
    return evaluated_by(fast, formula, *primals[0], recompute=recompute), tangent


def saturate(slope: Array) -> Array:
    """Keeps an overflowing slope finite, since a tangent of 0 would turn it into NaN."""
    return jnp.where(jnp.isinf(slope), jnp.sign(slope) * jnp.finfo(slope.dtype).max, slope)


def is_moving(tangent: Any) -> bool:
    """Whether a rule with symbolic zeros was given a real tangent."""
    return tangent is not None and not isinstance(tangent, SymbolicZero)


def partial_jvp(
    function: Callable[..., T], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[T, T]:
    """`jax.jvp` in those leaves whose tangent is not a symbolic zero."""
    leaves, tree = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if is_moving(t)}

    def of_moving(moved: dict[int, Array]) -> T:
        return function(*jax.tree.unflatten(tree, [moved.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
