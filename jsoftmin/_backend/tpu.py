"""Accurate float32 functions from what a TPU does well: sums, products and bit operations.

XLA has an accurate exp and expm1 there on request, but no such log or division. Subnormal numbers
count as 0, as they do in the hardware.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._base.arrays import horner

_FRACTION_BITS, _BIAS = 23, 127
_EXPONENT_MASK = 0xFF << _FRACTION_BITS

accurate_exp = functools.partial(lax.exp, accuracy=lax.AccuracyMode.HIGHEST)
accurate_expm1 = functools.partial(lax.expm1, accuracy=lax.AccuracyMode.HIGHEST)


def accurate_divide(x: Array, y: Array) -> Array:
    """x/y within 0.7 last places, so that a quotient which the type can hold is exact."""
    # Between significands, neither a reciprocal nor a remainder can underflow.
    (top, top_exponent), (bottom, bottom_exponent) = _split(x), _split(y)
    rough = top / bottom
    # Products of 12-bit halves are exact, so this finds the remainder without a fused multiply-add.
    head, bottom_head = _leading_half(rough), _leading_half(bottom)
    remainder = (top - head * bottom_head) - head * (bottom - bottom_head)
    exponent = top_exponent - bottom_exponent
    half = exponent >> 1  # The whole power may lie beyond the type's range.
    quotient = (head + remainder / bottom) * _power_of_two(half) * _power_of_two(exponent - half)
    return jnp.where(_is_normal(rough), quotient, rough)


def accurate_log(x: Array) -> Array:
    """log(x) within 2 last places."""
    return _log(x, x - 1)


def accurate_log1p(x: Array) -> Array:
    """log(1 + x) within 3 last places."""
    return _log(1 + x, x)


def _log(x: Array, less_one: Array) -> Array:
    """log(x), given also an x − 1 that is accurate near 0."""
    significand, exponent = _split(x)
    is_high = significand > math.sqrt(2)
    exponent += is_high.astype(jnp.int32)
    f = jnp.where(exponent == 0, less_one, jnp.where(is_high, significand * 0.5, significand) - 1)
    # log(1 + f) = 2·atanh(s) = 2s + 2s³/3 + …, and 2s = f − s·f leaves the largest term exact.
    s = accurate_divide(f, 2 + f)
    tail = s * s * horner([2 / k for k in (3, 5, 7, 9)], s * s)
    result = exponent.astype(x.dtype) * math.log(2) + (f - s * (f - tail))
    limit = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where(_is_normal(x) & (x > 0), result, limit)


def _split(x: Array) -> tuple[Array, Array]:
    """m and e with x = m·2**e and 1 ≤ |m| < 2. For 0, an infinity or NaN, m is x."""
    exponent = ((_bits(x) & _EXPONENT_MASK) >> _FRACTION_BITS) - _BIAS
    significand = _from_bits((_bits(x) & ~_EXPONENT_MASK) | (_BIAS << _FRACTION_BITS))
    return jnp.where(_is_normal(x), significand, x), exponent


def _is_normal(x: Array) -> Array:
    biased = _bits(x) & _EXPONENT_MASK
    return (biased != 0) & (biased != _EXPONENT_MASK)


def _leading_half(x: Array) -> Array:
    return _from_bits(_bits(x) & ~0xFFF)


def _power_of_two(exponent: Array) -> Array:
    return _from_bits((exponent + _BIAS) << _FRACTION_BITS)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
