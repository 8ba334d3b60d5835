"""Conformal ranks: which order statistic gives the guarantee asked for."""

import bisect
import functools
import math
import operator
from fractions import Fraction
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jsoftmin._base import checks

MAX_INSTANCES = 2**31 - 2  # n + 1 is an int32.

# α is held as 8 digits in base 65,536. With those 128 bits,
# floor(α·(n + 1)) is exact for any float's decimal.
_BASE, _DIGITS = 2**16, 8


class Level(NamedTuple):
    """The coverage to guarantee.

    Attributes:
      alpha_digits: α, as `check_alpha` gives it.
      risk: 1 − confidence, or None for coverage on average over calibration sets.
    """

    alpha_digits: Any
    risk: Any

    @property
    def is_valid(self) -> Array:
        """False for traced nonsense."""
        valid = jnp.any(self.alpha_digits)
        return valid if self.risk is None else valid & ~jnp.isnan(self.risk)

    def coverage(self, dtype: DTypeLike) -> Array:
        """1 − α."""
        return _from_digits(_BASE - 1 - self.alpha_digits, dtype)

    def rank(self, n: Array, most: Any) -> Array:
        """The rank among n scores, where n ≤ `most`."""
        return _rank(n, self, most if isinstance(most, int) else MAX_INSTANCES)


@overload
def conformal_rank(n: int, alpha: float | Fraction, *, confidence: float | None = None) -> int: ...
@overload
def conformal_rank(
    n: ArrayLike, alpha: ArrayLike | Fraction, *, confidence: ArrayLike | None = None
) -> int | Array: ...
def conformal_rank(n: Any, alpha: Any, *, confidence: Any = None) -> int | Array:
    """The rank k = ceil((1 − α)(n + 1)) of the conformal quantile among n scores.

    It is exact for the decimal α as typed. A traced α has already been rounded, so there k may be
    one more where (1 − α)(n + 1) is a whole number.

    Args:
      n: The number of scores: an integer or an integer array, which may be traced.
      alpha: The miscoverage level, a scalar in (0, 1).
      confidence: As in `calibrate`. Then k is the least with P(Bin(n, 1 − α) < k) ≥ confidence.

    Returns:
      k, from 1 to n + 1; an `int` unless n is a JAX array or α is traced. k = n + 1 means that
      there are too few scores, and is also the answer to traced nonsense.

    Examples:
      >>> import jsoftmin as jsm
      >>> jsm.conformal_rank(149, 0.18)
      123
    """
    if not isinstance(n, int):
        n = checks.as_real("n", n)
        if n.dtype.kind not in "iu":
            raise TypeError(f"n must be an integer count of scores, got {n.dtype}: {n}.")
    if checks.is_traced(n):
        return _rank(n.astype(jnp.int32), check_level(alpha, confidence), MAX_INSTANCES)
    known = np.asarray(n)
    checks.require("n", known, np.asarray(known >= 0), "at least 0")
    is_number = known.ndim == 0 and not isinstance(n, jax.Array)
    if is_number and confidence is None and not checks.is_traced(alpha):
        size = operator.index(n) + 1
        return size - math.floor(_as_typed(alpha) * size)
    most = int(known.max(initial=0))
    check_count(most)
    rank = _rank(known.astype(np.int32), check_level(alpha, confidence), 2 ** most.bit_length())
    return int(rank) if is_number and not checks.is_traced(rank) else rank


def required_instances(
    alpha: float | Fraction, confidence: float | None = None, *, slack: float | None = None
) -> int:
    """How many calibration instances a guarantee needs. With groups, each needs this many.

    Args:
      alpha: The miscoverage level, in (0, 1).
      confidence: As in `calibrate`.
      slack: How far the expected coverage may exceed 1 − α. Without it, the answer is the least
        number that avoids the worst-case fallback, and the rule there takes the sample's maximum.

    Returns:
      A number that is enough. With `slack`, a slightly smaller one may be too.

    Examples:
      >>> import jsoftmin as jsm
      >>> jsm.required_instances(0.1), jsm.required_instances(0.1, confidence=0.95)
      (9, 29)
    """
    level, coverage = check_level(alpha, confidence), 1 - _as_typed(alpha)
    if slack is not None and not slack > 0:
        raise ValueError(
            f"slack must be positive, got {slack}. For 90% to 91% coverage, pass 0.01."
        )

    def is_enough(n: int) -> bool:
        rank = int(_rank(np.int32(n), level, MAX_INSTANCES))
        return rank <= n and (slack is None or rank / (n + 1) <= coverage + slack)

    high = 1
    while not is_enough(high):
        high *= 2
        check_count(high)
    return high // 2 + bisect.bisect_left(range(high // 2, high), True, key=is_enough)


def check_level(alpha: Any, confidence: Any = None) -> Level:
    """Checks α and the confidence."""
    if confidence is None:
        return Level(check_alpha(alpha), None)
    array = checks.as_scalar("confidence", confidence)
    if checks.is_traced(array):  # The confidence meant may be up to a rounding error larger.
        array = lax.stop_gradient(array.astype(jnp.result_type(array, float)))
        risk = jnp.maximum(1 - array - jnp.finfo(array.dtype).epsneg, 0)
        return Level(check_alpha(alpha), jnp.where((array > 0) & (array < 1), risk, jnp.nan))
    if not 0 < array < 1:
        raise ValueError(
            f"confidence must lie strictly between 0 and 1, such as 0.95, got {array}."
        )
    return Level(check_alpha(alpha), np.float32(1 - Fraction(str(np.asarray(array)[()]))))


def check_count(n: Any) -> None:
    """Refuses more instances than the counts can hold."""
    if isinstance(n, int | np.integer) and n > MAX_INSTANCES:
        raise ValueError(f"At most {MAX_INSTANCES:,} instances fit, got {n:,}. Subsample them.")


def check_alpha(alpha: Any) -> Any:
    """α as the digits that `rank_at` takes. They are all 0 for a traced α outside (0, 1)."""
    if checks.is_traced(alpha):
        return _traced_digits(checks.as_scalar("alpha", alpha))
    scaled = min(math.ceil(_as_typed(alpha) * _BASE**_DIGITS), _BASE**_DIGITS - 1)
    return np.frombuffer(scaled.to_bytes(2 * _DIGITS, "big"), ">u2").astype(np.uint32)


@jax.jit
def rank_at(n: Array, alpha_digits: Array) -> Array:
    """k = n + 1 − floor(α·(n + 1)), by long multiplication in 32 bits."""
    size = jnp.maximum(n, 0).astype(jnp.uint32) + 1
    high, low = size // _BASE, size % _BASE
    carry = jnp.zeros_like(size)
    for i in reversed(range(_DIGITS)):
        digit = alpha_digits[i]
        carry = digit * high + carry // _BASE + (carry % _BASE + digit * low) // _BASE
    return (size - carry).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=2)
def _rank(n: Array, level: Level, most: int) -> Array:
    rank = rank_at(n, level.alpha_digits)
    if level.risk is None:
        return rank
    # The number of misses is Binomial(n, α). Its probabilities come from their ratios, outward
    # from the mode, since float32 factorials and incomplete beta functions fail for large n.
    dtype, reach = jnp.float32, 6 * math.isqrt(most) + 50
    n, mode = n[..., None], (n + 1 - rank)[..., None]
    steps = lax.broadcasted_iota(dtype, (1,) * (n.ndim - 1) + (reach,), n.ndim - 1) + 1
    centre, coverage = mode.astype(dtype), level.coverage(dtype)
    mean = (n + 1).astype(dtype) * _from_digits(level.alpha_digits, dtype) * (1 - 2.0**-21)
    part = jnp.clip(mean - centre, 0, 1)  # Rounded down, as fewer misses allowed is the safe side.

    def log_ratios(offsets: Array, possible: Array) -> Array:
        """log of P(j)/P(j − 1) at j = mode + offset."""
        change = (part - offsets) / (jnp.where(possible, centre + offsets, 1) * coverage)
        return jnp.log1p(jnp.where(possible, jnp.maximum(change, -1), 0))

    can_rise, can_fall = steps <= (n - mode).astype(dtype), steps <= centre
    above = jnp.where(can_rise, jnp.exp(jnp.cumsum(log_ratios(steps, can_rise), -1)), 0)
    below = jnp.where(can_fall, jnp.exp(-jnp.cumsum(log_ratios(1 - steps, can_fall), -1)), 0)
    cumulative = jnp.cumsum(
        jnp.concatenate([below[..., ::-1], jnp.ones_like(centre), above], -1), -1
    )
    allowed = cumulative <= cumulative[..., -1:] * level.risk.astype(dtype) * (1 - 2.0**-15)
    misses = mode[..., 0] - reach - 1 + jnp.sum(allowed, -1, jnp.int32)
    misses = jnp.where((level.risk > 0) & level.is_valid, jnp.maximum(misses, -1), -1)
    return n[..., 0] - misses


def _from_digits(digits: Array, dtype: DTypeLike) -> Array:
    places = np.asarray(float(_BASE) ** -np.arange(1, _DIGITS), dtype)
    return jnp.sum(digits[:-1].astype(dtype) * places)


def _as_typed(alpha: Any) -> Fraction:
    """The shortest decimal that rounds to α in its own type."""
    if not isinstance(alpha, Fraction):
        alpha = np.asarray(checks.as_scalar("alpha", alpha))[()]
    if not 0 < alpha < 1:
        raise ValueError(
            f"alpha must lie strictly between 0 and 1, got {alpha}. For 90% coverage, pass 0.1."
        )
    return Fraction(str(alpha))


@jax.jit
def _traced_digits(alpha: Array) -> Array:
    alpha = lax.stop_gradient(alpha.astype(jnp.result_type(alpha, float)))
    valid = (alpha > 0) & (alpha < 1)
    # The α that the user meant may be up to a rounding error smaller.
    rounding = float(jnp.finfo(alpha.dtype).eps)
    rest = jnp.where(valid, alpha.astype(checks.working_dtype(alpha.dtype)) * (1 - rounding), 0)
    digits = []
    for _ in range(_DIGITS):
        digits.append(jnp.floor(rest * _BASE))
        rest = rest * _BASE - digits[-1]
    result = jnp.stack(digits).astype(jnp.uint32)
    return jnp.where(jnp.arange(_DIGITS) == _DIGITS - 1, valid.astype(jnp.uint32), result)
