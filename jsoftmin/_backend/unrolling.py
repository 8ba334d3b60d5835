"""Evaluates operations on small arrays one entry at a time.

Mapped over pairs of points, ``sum((a - b)**2)`` is a reduction over a minor axis of length 3,
which XLA neither vectorises nor fuses on a CPU. As three scalar terms it is one elementwise loop
along the candidates, and its derivative is a few plain sums.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

_MOST_ENTRIES = 16

_ELEMENTWISE = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil clamp cos cosh div eq erf erfc
    exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg
    not or pow pvary rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh
    xor convert_element_type""".split()  # noqa: SIM905
)
_FOLDS = {"reduce_sum": lax.add, "reduce_and": lax.bitwise_and, "reduce_or": lax.bitwise_or}


@dataclasses.dataclass(frozen=True)
class _Parts:
    """A small array, as a NumPy array of scalar tracers."""

    entries: np.ndarray


def split(points: Array) -> Any:
    """Small points as nested lists of their coordinates, each along the leading axis."""
    if points.ndim == 1 or not _is_small(points.shape[1:]):
        return points
    return [split(points[:, i]) for i in range(points.shape[1])]


def as_parts(point: Any) -> Any:
    """One point of the result of `split`, as an operand for `apply`."""
    if not isinstance(point, list):
        return point
    return _Parts(np.stack([_entries(as_parts(part)) for part in point]))


def whole(value: Any) -> Any:
    """An operand as an array."""
    if not isinstance(value, _Parts):
        return value
    return jnp.stack(list(value.entries.flat)).reshape(value.entries.shape)


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies an elementwise function to an operand."""
    return _Parts(_map(function, value.entries)) if isinstance(value, _Parts) else function(value)


def apply(
    primitive: Primitive, params: dict[str, Any], operands: Sequence[Any], types: Sequence[Any]
) -> list[Any]:
    """The results of a primitive: entry by entry if an operand is held so and a rule exists."""
    if any(isinstance(operand, _Parts) for operand in operands):
        shapes = [x.entries.shape if isinstance(x, _Parts) else np.shape(x) for x in operands]
        rule = _rule(primitive, params, types[0]) if types else None
        if rule is not None and all(map(_is_small, [*shapes, types[0].shape])):
            found = rule(*map(_entries, operands))
            arrays = found if isinstance(found, list) else [found]
            arrays = [x.reshape(kind.shape) for x, kind in zip(arrays, types, strict=True)]
            return [_Parts(x) if x.ndim else x[()] for x in arrays]
    results = primitive.bind(*map(whole, operands), **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def _rule(primitive: Primitive, params: dict[str, Any], kind: Any) -> Callable[..., Any] | None:
    """A function of arrays of entries. `apply` gives its result the right shape."""
    name = primitive.name
    if name in _ELEMENTWISE and params.get("sharding") is None:

        def scalar(*entries: Any) -> Any:
            result = primitive.bind(*entries, **params)
            return result[0] if primitive.multiple_results else result

        return functools.partial(_map, scalar)
    if name in _FOLDS:
        return lambda x: _fold(_FOLDS[name], x, params["axes"])
    if name == "dot_general" and kind.dtype.itemsize >= 4:  # Half types accumulate in float32.
        return functools.partial(_contract, params["dimension_numbers"], kind.dtype)
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return lambda x: x
    if name == "transpose":
        return lambda x: x.transpose(params["permutation"])
    if name == "slice":
        strides = params["strides"] or itertools.repeat(1)
        index = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
        return lambda x: x[index]
    if name == "broadcast_in_dim" and list(axes := params["broadcast_dimensions"]) == sorted(axes):
        new = tuple(axis for axis in range(kind.ndim) if axis not in axes)
        return lambda x: np.broadcast_to(np.expand_dims(x, new), kind.shape)
    if name == "concatenate":
        return lambda *xs: np.concatenate(xs, params["dimension"])
    if name == "unstack":
        return lambda x: np.split(x, x.shape[params["axis"]], params["axis"])
    return None


def _is_small(shape: tuple[int, ...]) -> bool:
    return all(isinstance(n, int) for n in shape) and 0 < math.prod(shape) <= _MOST_ENTRIES


def _tabulate(shape: tuple[int, ...], entry: Callable[[tuple[int, ...]], Any]) -> np.ndarray:
    entries = np.empty(shape, object)
    for index in np.ndindex(shape):
        entries[index] = entry(index)
    return entries


def _entries(value: Any) -> np.ndarray:
    if isinstance(value, _Parts):
        return value.entries
    return _tabulate(np.shape(value), lambda index: value[index] if index else value)


def _map(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    arrays = np.broadcast_arrays(*arrays)
    return _tabulate(arrays[0].shape, lambda index: function(*(x[index] for x in arrays)))


def _fold(combine: Callable[[Any, Any], Any], x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    kept = x.shape[: x.ndim - len(axes)]
    x = x.reshape(*kept, -1)
    return _tabulate(kept, lambda index: functools.reduce(combine, x[index]))


def _contract(numbers: Any, dtype: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def grouped(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        x = _map(lambda entry: lax.convert_element_type(entry, dtype), x)
        return x.transpose(*batch, *free, *summed).reshape(sizes)

    a, b = map(grouped, (a, b), *numbers)
    return _fold(lax.add, _map(lax.mul, a[:, :, None], b[:, None]), (3,))
