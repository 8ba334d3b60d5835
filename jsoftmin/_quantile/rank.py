"""Conformal ranks: which order statistic gives the guarantee asked for."""

import bisect
import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jsoftmin._backend.elementary import divide, exp, log1p
from jsoftmin._base import checks

T = TypeVar("T")

MAX_INSTANCES = 2**31 - 2  # n + 1 is an int32.

# α is held as 8 digits in base 65,536. With those 128 bits,
# floor(α·(n + 1)) is exact for any float's decimal.
_BASE, _DIGITS = 2**16, 8
_DECIMALS = 16  # A rounded α is read as a decimal of up to this many places.


class Level(NamedTuple):
    """The coverage to guarantee.

    Attributes:
      alpha_digits: α, as `check_alpha` gives it. Only `each` takes an array of several.
      risk: 1 − confidence, or None for coverage on average over calibration sets.
    """

    alpha_digits: Any
    risk: Any

    @property
    def is_valid(self) -> Array:
        """False for traced nonsense."""
        valid = jnp.any(self.alpha_digits)
        return valid if self.risk is None else valid & ~jnp.isnan(self.risk)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of α."""
        return self.alpha_digits.shape[:-1]

    def each(self, function: Callable[["Level"], T]) -> T:
        """Calls a function of one level for each α, and gives its results α's axes in front."""
        shape, digits = self.shape, self.alpha_digits.reshape(-1, _DIGITS)
        if not shape:
            return function(self)
        results = lax.map(lambda x: function(Level(x, self.risk)), digits)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)

    def alpha(self, dtype: DTypeLike) -> Array:
        """α."""
        return _from_digits(self.alpha_digits, dtype)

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

    It is exact for the decimal α that was meant, whether typed or computed as ``1 - 0.9``. For a
    traced α that holds up to 6 significant digits (9 in float64); beyond, k may be one more.

    Args:
      n: The number of scores: an integer or an integer array, which may be traced.
      alpha: As in `calibrate`.
      confidence: As in `calibrate`. Then k is the least with P(Bin(n, 1 − α) < k) ≥ confidence.

    Returns:
      k, from 1 to n + 1; an `int` unless n or α is an array or traced. k = n + 1 means that
      there are too few scores, and is also the answer to traced nonsense.

    Examples:
      >>> import jsoftmin as jsm
      >>> jsm.conformal_rank(149, 0.18)
      123
    """
    if not isinstance(n, int):
        n = checks.as_integers("n", n, "It is a count of scores.")
    level = check_level(alpha, confidence)
    if checks.is_traced(n):
        return _rank(n.astype(jnp.int32), level, MAX_INSTANCES)
    known = np.asarray(n)
    checks.require("n", known, np.asarray(known >= 0), "at least 0")
    is_number = known.ndim == 0 and not isinstance(n, jax.Array) and not level.shape
    if is_number and confidence is None and not checks.is_traced(alpha):
        size = operator.index(n) + 1
        return size - math.floor(as_meant(alpha) * size)
    most = int(known.max(initial=0))
    check_count(most)
    rank = _rank(known.astype(np.int32), level, 2 ** most.bit_length())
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
    level, coverage = check_level(alpha, confidence), 1 - as_meant(alpha)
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
    """Checks α, which may be an array, and the confidence."""
    alphas = np.asarray(alpha) if isinstance(alpha, Fraction) else checks.as_real("alpha", alpha)
    if checks.is_traced(alphas):
        digits = jnp.vectorize(_traced_digits, signature="()->(d)")(alphas)
    else:
        digits = np.array([*map(check_alpha, np.asarray(alphas).flat)], np.uint32)
        digits = digits.reshape(*alphas.shape, _DIGITS)
    if confidence is None:
        return Level(digits, None)
    array = checks.as_scalar("confidence", confidence)
    if checks.is_traced(array):  # The confidence meant may be up to a rounding error larger.
        array = lax.stop_gradient(array.astype(jnp.result_type(array, float)))
        risk = jnp.maximum(1 - array - jnp.finfo(array.dtype).epsneg, 0)
        return Level(digits, jnp.where((array > 0) & (array < 1), risk, jnp.nan))
    if not 0 < array < 1:
        raise ValueError(
            f"confidence must lie strictly between 0 and 1, such as 0.95, got {array}."
        )
    return Level(digits, np.float32(1 - Fraction(str(np.asarray(array)[()]))))


def check_count(n: Any) -> None:
    """Refuses more instances than the counts can hold."""
    if isinstance(n, int | np.integer) and n > MAX_INSTANCES:
        raise ValueError(f"At most {MAX_INSTANCES:,} instances fit, got {n:,}. Subsample them.")


def check_alpha(alpha: Any) -> Any:
    """A scalar α as the digits that `rank_at` takes; all 0 if it is traced and outside (0, 1)."""
    if checks.is_traced(alpha):
        return _traced_digits(checks.as_scalar("alpha", alpha))
    scaled = min(math.ceil(as_meant(alpha) * _BASE**_DIGITS), _BASE**_DIGITS - 1)
    return np.frombuffer(scaled.to_bytes(2 * _DIGITS, "big"), ">u2").astype(np.uint32)


@jax.jit
def rank_at(n: Array, alpha_digits: Array) -> Array:
    """k = n + 1 − floor(α·(n + 1))."""
    size = jnp.maximum(n, 0).astype(jnp.uint32) + 1
    return (size - _multiply(size, alpha_digits)[1]).astype(jnp.int32)


def _multiply(number: Array, digits: Array) -> tuple[Array, Array]:
    """The fractional digits and the whole part of a product, by long multiplication in 32 bits."""
    high, low = number // _BASE, number % _BASE
    carry, fraction = jnp.zeros_like(number), []
    for i in reversed(range(_DIGITS)):
        column = carry % _BASE + digits[i] * low
        fraction.append(column % _BASE)
        carry = digits[i] * high + carry // _BASE + column // _BASE
    return jnp.stack(fraction[::-1], -1), carry


@functools.partial(jax.jit, static_argnums=2)
def _rank(n: Array, level: Level, most: int) -> Array:
    if level.shape:
        return level.each(lambda one: _rank(n, one, most))
    rank = rank_at(n, level.alpha_digits)
    if level.risk is None:
        return rank
    # The number of misses is Binomial(n, α). Its probabilities come from their ratios, outward
    # from the mode, since float32 factorials and incomplete beta functions fail for large n.
    dtype, reach = jnp.float32, 6 * math.isqrt(most) + 50
    n, mode = n[..., None], (n + 1 - rank)[..., None]
    steps = lax.broadcasted_iota(dtype, (1,) * (n.ndim - 1) + (reach,), n.ndim - 1) + 1
    centre, coverage = mode.astype(dtype), level.coverage(dtype)
    mean = (n + 1).astype(dtype) * level.alpha(dtype) * (1 - 2.0**-21)
    part = jnp.clip(mean - centre, 0, 1)  # Rounded down, as fewer misses allowed is the safe side.

    def log_ratios(offsets: Array, possible: Array) -> Array:
        """log of P(j)/P(j − 1) at j = mode + offset."""
        change = divide(part - offsets, jnp.where(possible, centre + offsets, 1) * coverage)
        return log1p(jnp.where(possible, jnp.maximum(change, -1), 0))

    can_rise, can_fall = steps <= (n - mode).astype(dtype), steps <= centre
    above = jnp.where(can_rise, exp(jnp.cumsum(log_ratios(steps, can_rise), -1)), 0)
    below = jnp.where(can_fall, exp(-jnp.cumsum(log_ratios(1 - steps, can_fall), -1)), 0)
    chances = jnp.concatenate([below[..., ::-1], jnp.ones_like(centre), above], -1)
    cumulative = jnp.cumsum(chances, -1)
    allowed = cumulative <= cumulative[..., -1:] * level.risk.astype(dtype) * (1 - 2.0**-15)
    misses = mode[..., 0] - reach - 1 + jnp.sum(allowed, -1, jnp.int32)
    misses = jnp.where((level.risk > 0) & level.is_valid, jnp.maximum(misses, -1), -1)
    return n[..., 0] - misses


def _from_digits(digits: Array, dtype: DTypeLike) -> Array:
    places = np.asarray(float(_BASE) ** -np.arange(1, _DIGITS), dtype)
    return jnp.sum(digits[:-1].astype(dtype) * places)


def as_meant(alpha: Any) -> Fraction:
    """The shortest decimal that gives α in its own type, as typed or as 1 − coverage."""
    if not isinstance(alpha, Fraction):
        alpha = np.asarray(checks.as_scalar("alpha", alpha))[()]
    if not 0 < alpha < 1:
        raise ValueError(
            f"alpha must lie strictly between 0 and 1, got {alpha}. For 90% coverage, pass 0.1."
        )
    if isinstance(alpha, Fraction):
        return alpha
    exact, last_place = Fraction(float(alpha)), Fraction(float(jnp.finfo(alpha.dtype).epsneg))
    if exact % last_place == 0:  # It may have the rounding errors of a number near 1.
        for decimal in (round(exact, places) for places in range(1, _DECIMALS)):
            if 0 < decimal < 1 and abs(decimal - exact) <= last_place * 3 / 4:
                return decimal
    return Fraction(str(alpha))


@jax.jit
def _traced_digits(alpha: Array) -> Array:
    """The digits of the short decimal that α is within rounding of, or else of a little less."""
    alpha = lax.stop_gradient(alpha.astype(jnp.result_type(alpha, float)))
    valid, info = (alpha > 0) & (alpha < 1), jnp.finfo(alpha.dtype)
    alpha = jnp.where(valid, alpha, 0).astype(checks.working_dtype(alpha.dtype))
    rest, digits = alpha * (1 - float(info.eps)), []
    for _ in range(_DIGITS - 1):
        digits.append(jnp.floor(rest * _BASE))
        rest = rest * _BASE - digits[-1]
    rounded_down = jnp.stack([*digits, valid.astype(alpha.dtype)]).astype(jnp.uint32)

    # If α could be 1 − coverage, it has the rounding error of a number near 1.
    in_last_places = alpha / float(info.epsneg)
    is_complement = in_last_places == jnp.round(in_last_places)
    doubt = jnp.where(is_complement, float(info.epsneg) / 2, alpha * 0)
    powers = 10.0 ** np.arange(1, _DECIMALS + 1, dtype=alpha.dtype)
    numerators = jnp.round(alpha * powers)
    fits = jnp.abs(alpha * powers - numerators) <= (doubt + alpha * float(info.eps)) * powers
    fits &= (numerators >= 1) & (numerators < np.minimum(powers, 1e9 if info.bits == 64 else 1e6))
    shortest = jnp.argmax(fits)
    units = jnp.stack([check_alpha(Fraction(1, 10**i)) for i in range(1, _DECIMALS + 1)])
    decimal, _ = _multiply(numerators[shortest].astype(jnp.uint32), units[shortest])
    return jnp.where(jnp.any(fits), decimal, rounded_down)
