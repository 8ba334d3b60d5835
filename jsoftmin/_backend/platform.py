"""Tells one CPU device from all else. Only this folder may ask."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

T = TypeVar("T")


def is_local(rows: Any) -> bool:
    """Whether the rows have a known shape and lie on one device, so that slicing them is cheap."""

    def is_whole(x: Array) -> bool:
        sharding = jax.typeof(x).sharding
        # Even on one device, an axis that is typed as sharded cannot be sliced or reshaped freely.
        return sharding.mesh.size <= 1 and not any(sharding.spec)

    return all(
        all(isinstance(n, int) for n in x.shape) and is_whole(x) for x in jax.tree.leaves(rows)
    )


def per_platform(rows: Any, *, cpu: Callable[[], T], default: Callable[[], T]) -> T:
    """Calls `cpu` for rows on one CPU device and `default` for all others."""
    return lax.platform_dependent(cpu=cpu, default=default) if is_local(rows) else default()


def cpu_or_accelerator(cpu: Callable[..., T], accelerator: Callable[..., T], *operands: Any) -> T:
    """Calls one of two equal functions. The second is traced only if a program needs it.

    Neither may close over a traced value, or be mapped or differentiated.
    """
    cpu, (leaves, tree) = jax.jit(cpu), jax.tree.flatten(operands)
    traced, shapes = jax.make_jaxpr(cpu, return_shape=True)(*operands)
    has_float64 = jax.dtypes.canonicalize_dtype(float) == "float64"

    def flat(*leaves: Array) -> list[Array]:
        with jax.enable_x64(has_float64):
            return jax.tree.leaves(accelerator(*jax.tree.unflatten(tree, leaves)))

    def deferred() -> T:
        results = _DEFERRED.bind(*leaves, function=flat, types=tuple(traced.out_avals))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return lax.platform_dependent(cpu=lambda: cpu(*operands), default=deferred)


_DEFERRED = Primitive("traced_when_lowered")
_DEFERRED.multiple_results = True
_DEFERRED.def_impl(lambda *operands, function, types: function(*operands))
_DEFERRED.def_abstract_eval(lambda *operands, function, types: types)
mlir.register_lowering(
    _DEFERRED,
    lambda context, *operands, function, types: mlir.lower_fun(function)(context, *operands),
)
