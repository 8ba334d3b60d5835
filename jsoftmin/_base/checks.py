"""Turns arguments into arrays, and refuses the concrete ones that make no sense."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

P = ParamSpec("P")
T = TypeVar("T")
Values: TypeAlias = ArrayLike | Sequence[Any]
Axis: TypeAlias = int | tuple[int, ...]

_FLOAT32 = np.dtype(np.float32)
MAX_COUNT = 2**31 - 1  # The largest int32.
INV_TEMP_RULE = "at least 0 (it is 1/temperature)"


def is_traced(x: Any) -> bool:
    """Whether the value of `x` is unknown until the computation runs."""
    return isinstance(x, jax.core.Tracer)


def has_known_nan(x: Any) -> bool:
    """Whether `x` is concrete and holds a NaN."""
    return not is_traced(x) and bool(np.isnan(x).any())


def as_real(name: str, value: Values) -> Any:
    """`value` as a JAX or NumPy array of real numbers."""
    array: Any = value
    if getattr(value, "dtype", None) is _FLOAT32 and isinstance(value, jax.Array):
        return value  # The checks below would take as long as a small call.
    leaves = (
        [value] if isinstance(value, np.ndarray | float | jax.Array) else jax.tree.leaves(value)
    )
    if any(isinstance(x, np.ma.MaskedArray) for x in leaves):
        raise TypeError(f"{name} holds a masked array. Pass its .data, and its ~mask as `where`.")
    if isinstance(value, tuple) and hasattr(value, "inv_temp"):
        raise TypeError(f"{name} is a whole {type(value).__name__}. Pass its .inv_temp.")
    if not isinstance(value, jax.Array):
        try:
            traced = any(map(is_traced, leaves))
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


def as_integers(name: str, value: Values, advice: str, kinds: str = "iu") -> Any:
    """`as_real`, for counts, labels and indices. `kinds` are those of NumPy's types."""
    array = as_real(name, value)
    if array.dtype.kind not in kinds:
        raise TypeError(f"{name} must hold integers, got {array.dtype}. {advice}")
    return array


def as_floats(name: str, value: Values) -> Array:
    """`value` as a floating-point JAX array. Integers take JAX's default float type."""
    array = in_float_type(name, as_real(name, value))
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def in_float_type(name: str, array: Any) -> Any:
    """A real array in the type of `as_floats`, but still on the host if it was."""
    if not isinstance(array, np.ndarray):
        is_float = array.dtype.kind == "f" or jnp.issubdtype(array.dtype, jnp.floating)
        return array if is_float else array.astype(float)
    dtype = float_type(array.dtype)
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype, copy=False)
    except FloatingPointError:
        raise ValueError(
            f"{name} holds finite values too large for {dtype}. Rescale them or enable float64."
        ) from None


def float_type(dtype: np.dtype) -> np.dtype:
    """The type that `as_floats` gives to a NumPy array of this one."""
    floating = dtype.kind == "f" or jnp.issubdtype(dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(dtype.type if floating and dtype.itemsize <= 8 else float)


def refuse_narrowing(name: str, array: Any, dtype: DTypeLike) -> None:
    """Refuses a NumPy array that in `dtype` would wrap round, or lose its gaps to an offset.

    The gaps are those along the first axis. Rounding may move them by up to 0.001, or by a
    thousandth of their range, which falls to a millionth once it moves them by more than 1.
    """
    if not isinstance(array, np.ndarray) or array.dtype == dtype or array.dtype.kind not in "iuf":
        return
    advice = "Subtract an offset in NumPy first, or enable 64-bit types with jax_enable_x64"
    if np.dtype(dtype).kind in "iu":
        require(name, array, array.astype(dtype) == array, f"within {np.dtype(dtype)} ({advice})")
        return
    columns = np.atleast_2d(array.T)
    for column in columns[(np.abs(columns) > 1e-3 / np.finfo(dtype).eps).any(-1)]:
        # The middle half of the distinct values leaves out padding and sentinels.
        values = np.unique(column[np.isfinite(column) & (column != 0)]).astype(np.longdouble)
        values = values[len(values) // 4 : len(values) - len(values) // 4]
        if values.size and np.abs(values).max() < np.finfo(dtype).max:
            moved, span = float(np.ptp(values.astype(dtype) - values)), float(np.ptp(values))
            if moved > np.clip(1e-3 * span, 1e-3, max(1, 1e-6 * span)):
                raise ValueError(
                    f"{name} holds {array.dtype} values near {float(values[0]):.6g}, whose "
                    f"differences {np.dtype(dtype)} would change by {moved:.3g}. {advice}."
                )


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


def require_if_concrete(name: str, array: Any, allows: Callable[[Any], Any], rule: str) -> None:
    """`require`, unless the array is traced. A bad traced value must give NaN instead."""
    if not is_traced(array):
        known = np.asarray(array)
        known = known if known.dtype.kind in "biu" else known.astype(np.float64)
        require(name, known, np.asarray(allows(known)), rule)


def checked_floats(name: str, value: Values, allows: Callable[[Any], Any], rule: str) -> Array:
    """`as_floats`, with a bad entry refused if it is concrete, and NaN if it is traced."""
    array = as_real(name, value)
    require_if_concrete(name, array, allows, rule)
    array = as_floats(name, array)
    return jnp.where(allows(array), array, jnp.nan)


def as_scalar(name: str, value: Any, advice: str = "Use jax.vmap to try several values.") -> Any:
    """`value` as a real array with no axes."""
    array = as_real(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}. {advice}")
    return array


def static_integer(name: str, value: Any, least: float = -np.inf) -> int:
    """An integer that sets a shape or an axis, and so cannot be traced."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a static integer, got {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}.")
    return number


def as_axis(name: str, axis: Any, shape: tuple[int, ...], of: str) -> int:
    """An axis of an array of this shape, counted from 0."""
    axis = static_integer(name, axis)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{name}={axis} is not an axis of {of}, whose shape is {shape}.")
    return axis % len(shape)


def as_axes(axis: Any, shape: tuple[int, ...]) -> Axis:
    """The `axis` of costs of this shape, counted from 0. Only none or several are a tuple."""
    if not isinstance(axis, tuple):
        return as_axis("axis", axis, shape, "costs")
    axes = sorted(as_axis("axis", x, shape, "costs") for x in axis_tuple(axis))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis} repeats an axis of costs, whose shape is {shape}.")
    return axes[0] if len(axes) == 1 else tuple(axes)


def axis_tuple(axis: Any) -> tuple[int, ...]:
    """An `axis` argument as a tuple of integers."""
    return tuple(static_integer("axis", x) for x in (axis if isinstance(axis, tuple) else [axis]))


def as_example(like: Values, counted: str) -> Any:
    """The `like` of an `init`: an example of one step's input, or just the length of a 1-D one."""
    array = as_real("like", like)
    if array.ndim:
        return array
    if is_traced(array) or array.dtype.kind not in "iu" or array < 1:
        raise ValueError(
            f"like must be a static number of {counted}, 1 or more, got {like}. "
            "Or give an array in the shape of one step's input."
        )
    return np.zeros(int(array))


def refuses(**reasons: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Says why a function lacks a keyword that its siblings take."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            for name in kwargs.keys() & reasons.keys():
                owner = function.__qualname__.removesuffix(".__init__")
                raise TypeError(f"{owner} takes no {name}: {reasons[name]}.")
            return function(*args, **kwargs)

        return checked

    return decorate


def _brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else text[:57] + "..."
