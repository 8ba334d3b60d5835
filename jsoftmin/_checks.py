"""Turns arguments into arrays, and refuses the concrete ones that make no sense."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

Values: TypeAlias = ArrayLike | Sequence[Any]


def is_traced(x: Any) -> bool:
    """Whether the value of `x` is unknown until the computation runs."""
    return isinstance(x, jax.core.Tracer)


def varying_axes(x: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which `x` may differ."""
    return jax.typeof(x).manual_axis_type.varying


def as_real(name: str, value: Values) -> Any:
    """`value` as a JAX or NumPy array of real numbers."""
    array: Any = value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Pass its .data, and its ~mask as `where`.")
    if isinstance(value, tuple) and hasattr(value, "inv_temp"):
        raise TypeError(f"{name} is a whole {type(value).__name__}. Pass its .inv_temp.")
    if not isinstance(value, jax.Array):
        try:
            traced = any(map(is_traced, jax.tree.leaves(value)))
            array = jnp.asarray(value) if traced else np.asarray(value)
        except ValueError as error:
            raise ValueError(
                f"{name} must be rectangular. Pad the short rows and mask the padding with `where`."
            ) from error
    if not (array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.floating)):
        got = _brief(value)
        if hasattr(value, "select_dtypes"):
            got = 'a DataFrame. Pass its .select_dtypes("number").to_numpy(float)'
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}: {got}.")
    return array


def as_floats(name: str, value: Values) -> Array:
    """`value` as a floating-point JAX array. Integers take JAX's default float type."""
    array = as_real(name, value)
    if isinstance(array, jax.Array):
        return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)
    dtype = float_type(array.dtype)
    try:
        with np.errstate(over="raise"):
            return jax.device_put(array.astype(dtype, copy=False))
    except FloatingPointError:
        raise ValueError(
            f"{name} holds finite values too large for {dtype}. Rescale them or enable float64."
        ) from None


def float_type(dtype: np.dtype) -> np.dtype:
    """The type that `as_floats` gives to a NumPy array of this one."""
    floating = dtype.kind == "f" or jnp.issubdtype(dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(dtype.type if floating and dtype.itemsize <= 8 else float)


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The type to compute in: float32, unless the input is float64."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def least_tol(dtype: DTypeLike) -> float:
    """The smallest tolerance, which keeps log(1/w_min)/tol finite."""
    return float(np.finfo(working_dtype(dtype)).tiny) * 128


def check_broadcasts(name: str, shape: tuple[int, ...], to: tuple[int, ...], what: str) -> None:
    """Refuses a shape that does not broadcast to `to`, which the message calls `what`."""
    fits = all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))
    if len(shape) > len(to) or not fits:
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to {what}, {to}. Reshape it, "
            "or use jax.vmap to try several values."
        )


def check_mask(where: Values | None, shape: tuple[int, ...], of: str) -> Array | None:
    """The `where` argument as a Boolean array that broadcasts to `shape`."""
    if where is None:
        return None
    mask = as_real("where", where)
    if mask.dtype != bool:
        raise TypeError(f"where must be Boolean, got {mask.dtype}. Compare it, as in `where != 0`.")
    check_broadcasts("where", mask.shape, shape, f"the shape of {of}")
    return mask


def require(name: str, values: np.ndarray, valid: np.ndarray, rule: str) -> None:
    """Names the first of the concrete `values` that is not `valid`."""
    if not valid.all():
        index = np.unravel_index(np.argmin(valid), valid.shape)
        value = np.broadcast_to(values, valid.shape)[index]
        place = f" at index {[int(i) for i in index]}" if index else ""
        raise ValueError(f"{name} must be {rule}, got {value}{place}.")


def _brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else text[:57] + "..."
