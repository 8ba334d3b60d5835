"""Ways to stop XLA from folding, fusing or recomputing a value."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def as_unknown(x: T) -> T:
    """`x`, treated as data even if it is a constant. XLA folds slowly, and sums naively."""
    return lax.optimization_barrier(x)


def computed_once(function: Callable[[], Array]) -> Array:
    """The result, stored. XLA would recompute it for each use, and round differently."""
    function = jax.jit(function)  # Traced once, for both platforms.
    return as_unknown(lax.platform_dependent(cpu=lambda: in_a_branch(function), default=function))


def in_a_branch(run: Callable[[], T]) -> T:
    """Runs in a branch that is always taken, so that its operands and results are stored.

    XLA's CPU backend fuses across a barrier, but not across a branch.
    """
    return or_zeros(as_unknown(jnp.array(True)), run)


def or_zeros(condition: Array, run: Callable[[], T]) -> T:
    """`run()` if the condition holds, and else zeros of the same types."""
    run = jax.jit(run)  # Traced once, for both uses.
    shapes = jax.eval_shape(run)
    return lax.cond(condition, run, lambda: jax.tree.map(jnp.zeros_like, shapes))
