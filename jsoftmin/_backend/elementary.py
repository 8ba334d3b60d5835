"""exp, log and division, good to a few last places on every platform.

A TPU's own are off by hundreds or thousands, which exceeds the safety margins. Each function here
is a JAX primitive that lowers to the plain operation, but in float32 on a TPU to one from `tpu`.
Unlike a branch on the platform, that costs no tracing and leaves other programs as they were.

A plain `/` still serves for a constant divisor, a first guess or the length of a step.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jsoftmin._backend import tpu


def _twin(plain: Primitive, on_tpu: Callable[..., Array]) -> Primitive:
    """An elementwise primitive with the types and values of `plain`, but for its TPU code."""
    on_tpu = jax.jit(on_tpu, inline=True)  # Traced once for each shape.

    def for_tpu(*operands: Array, **params: Any) -> Array:
        is_float32 = operands[0].dtype == jnp.float32
        return on_tpu(*operands) if is_float32 else plain.bind(*operands, **params)

    twin = Primitive(f"accurate_{plain.name}")
    twin.def_impl(functools.partial(xla.apply_primitive, twin))
    twin.def_effectful_abstract_eval(plain.abstract_eval)
    mlir.register_lowering(twin, mlir.lower_fun(plain.bind, multiple_results=False))
    mlir.register_lowering(twin, mlir.lower_fun(for_tpu, multiple_results=False), platform="tpu")
    (batching.defbroadcasting if plain is lax.div_p else batching.defvectorized)(twin)
    return twin


_TWINS = {
    lax.exp_p: _twin(lax.exp_p, tpu.accurate_exp),
    lax.expm1_p: _twin(lax.expm1_p, tpu.accurate_expm1),
    lax.log_p: _twin(lax.log_p, tpu.accurate_log),
    lax.log1p_p: _twin(lax.log1p_p, tpu.accurate_log1p),
    lax.div_p: _twin(lax.div_p, tpu.accurate_divide),
}


def _with_twins(function: Callable[..., Array]) -> Callable[..., Array]:
    """A `jax.numpy` function with its primitive swapped. It promotes and broadcasts as before."""

    def swapped(*operands: Any) -> Array:
        with jax.disable_jit():  # The trace then has no nested call.
            traced = jax.make_jaxpr(function)(*operands)
        steps = [x.replace(primitive=_TWINS.get(x.primitive, x.primitive)) for x in traced.eqns]
        return jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=steps), traced.consts, *operands)[0]

    return jax.jit(swapped, inline=True)


exp = _with_twins(jnp.exp)
expm1 = _with_twins(jnp.expm1)
log = _with_twins(jnp.log)
log1p = _with_twins(jnp.log1p)
divide = _with_twins(jnp.true_divide)

ad.defjvp2(_TWINS[lax.exp_p], lambda dx, result, x, **_: dx * result)
ad.defjvp2(_TWINS[lax.expm1_p], lambda dx, result, x, **_: dx * (result + 1))
ad.defjvp(_TWINS[lax.log_p], lambda dx, x, **_: divide(dx, x))
ad.defjvp(_TWINS[lax.log1p_p], lambda dx, x, **_: divide(dx, x + 1))
# JAX 0.10's own derivative has 1/y², which overflows long before the quotient does.
ad.defjvp2(
    _TWINS[lax.div_p],
    lambda dx, quotient, x, y: divide(dx, y),
    lambda dy, quotient, x, y: -quotient * divide(dy, y),
)


def _transpose_division(cotangent: Any, x: Any, y: Array) -> list[Any]:
    quotient = cotangent if isinstance(cotangent, ad.Zero) else divide(cotangent, y)
    # The rule for an addition undoes whatever broadcast x went through.
    return [ad.get_primitive_transpose(lax.add_p)(quotient, x, x)[0], None]


ad.primitive_transposes[_TWINS[lax.div_p]] = _transpose_division


def log_add_exp(x: Array, y: Array | float) -> Array:
    """log(exp(x) + exp(y)), for a finite y."""
    is_larger = x > y  # Unlike max and abs, selects keep the derivatives right at x = y.
    return jnp.where(is_larger, x, y) + log1p(exp(jnp.where(is_larger, y - x, x - y)))


def ratio(x: Array, y: Array) -> Array:
    """x/y, or x where y is 0."""
    return divide(x, jnp.where(y == 0, 1, y))


def over_inv_temp(nats: Array, inv_temp: Array) -> Array:
    """nats/λ with its limits: 0 for no nats, and else +inf at λ = 0, where derivatives are 0."""
    frozen = (inv_temp == 0) | (inv_temp == jnp.inf) | (nats == jnp.inf)
    is_infinite = (nats == jnp.inf) | ((nats > 0) & (inv_temp == 0))
    limit = jnp.where(is_infinite, jnp.inf, jnp.zeros_like(nats))
    quotient = divide(jnp.where(frozen, 0, nats), jnp.where(frozen, 1, inv_temp))
    return jnp.where(frozen, limit, quotient)
