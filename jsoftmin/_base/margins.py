"""The margins that keep a result on the safe side of its tolerance, whatever the rounding."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

# Relative sizes, in units of the type's epsilon.
_MARGIN = 128  # The tolerance is tightened by this, which exceeds any error in evaluating.
_SNAP = 64  # A root this near its upper bound is returned as the bound.
_NOISE = 32  # Evaluation error and the solver's residual together.


def tighten(tol: Array, is_floor: bool = False) -> Array:
    """The target that puts a root on the safe side of `tol` whatever the rounding."""
    margin = _MARGIN * _eps(tol.dtype)
    return tol * (1 + margin if is_floor else 1 - margin)


def snap(root: Array, upper: Array) -> Array:
    """Isolated minima all have the same threshold but for rounding. This makes it exactly so."""
    return jnp.where(root >= upper * (1 - _SNAP * _eps(root.dtype)), upper, root)


def noise(dtype: DTypeLike) -> float:
    """The relative amount by which the criterion at a computed root may seem off target."""
    return _NOISE * _eps(dtype)


def _eps(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)
