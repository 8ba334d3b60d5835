"""The partition sum of a tile, and from it the soft-min and its error. No derivatives."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, expm1, log, log1p, over_inv_temp
from jsoftmin._backend.layout import Layout
from jsoftmin._backend.merging import Sums
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.tilt import Tilt

# log(Z) is good to about eps/|log Z|, so it needs help only this close to Z = 1. With a prior,
# Z is a ratio of two rounded sums and needs it twice as far out.
_NEAR_ONE = 1 / 8
# log1p(Z − 1) is good to about N·eps, so on its own it serves rows up to this long.
_FEW_CANDIDATES = 24


class Relaxation(NamedTuple):
    """The soft-min of each instance. All is NaN for an invalid instance.

    Attributes:
      value: D, in the user's orientation.
      error: |D − best|.
      best: The true minimum, in the user's orientation; infinite for an empty instance.
      partition: Σ mass·exp(−λδ), and 1 for an empty instance. It comes only with `weights`.
        For a prior in logarithms it is that of the `Tilt`.
      weights: The Gibbs weights, if asked for. `relax_tile` leaves them undivided.
      slope: ∂error/∂λ as a constant, if asked for.
    """

    value: Array
    error: Array
    best: Array
    partition: Any = None
    weights: Any = None
    slope: Any = None

    def divided(self) -> "Relaxation":
        """Divides the weights by their sum. Outside the kernel, that fuses with their use."""
        if self.weights is None:
            return self
        return self._replace(weights=divide(self.weights, self.partition))


def relax_tile(
    tile: Tile, inv_temp: Array, *, normalize: bool = True, with_weights: bool = False
) -> Relaxation:
    """Evaluates the soft-min in one pass after the minimum, and takes another only if it must.

    The first pass has no guards, since a select would keep the exponentials from fusing into their
    sum. Every special case shows in its result instead.
    """
    tile, inv_temp = tile.with_absent_as_infinite(), _flushed(inv_temp)
    tile, sums = (tile, None) if tile.in_logs else _with_sums(tile, inv_temp, normalize)
    if tile.in_logs:
        tilt = Tilt.of(tile, inv_temp)
        partition, terms = tilt.partition, exp(tilt.log_terms)
    elif with_weights:
        partition, terms = tile.layout.with_infinite_differences(
            _weighted_terms, tile.candidates, tile.best, inv_temp
        )
    else:
        exponent = tile.layout.first_attempt(
            lambda: -inv_temp * tile.gap, lambda: _exponent(tile, inv_temp)
        )
        if normalize and _is_short(tile):
            log_ratio = _log_ratio_near_one(tile, exponent, normalize, sums)
            return _finish(tile, inv_temp, log_ratio, _underflow(tile), normalize, sums)
        partition = _partition(tile, exp(exponent))
    partition = sums.partition if sums else partition
    log_ratio = log(divide(tile.total, partition) if normalize else partition)
    if tile.in_logs:
        log_ratio += tilt.lift
    least = _NEAR_ONE if tile.candidates.weights is None else 2 * _NEAR_ONE
    result = _finish(tile, inv_temp, log_ratio, least, normalize, sums)
    if not with_weights:
        return result
    # None of these uses the error, so a caller that wants only the weights does not pay for it.
    invalid = (
        jnp.isnan(partition) if tile.candidates.allows_overflow else tile.is_invalid(partition)
    )
    invalid |= ~(inv_temp >= 0)
    return result._replace(
        best=jnp.where(invalid, jnp.nan, tile.best),
        partition=jnp.where(invalid, jnp.nan, jnp.where(tile.is_empty(), 1, partition)),
        weights=terms,
    )


def weights_of_tile(tile: Tile, inv_temp: Array, *, as_logs: bool) -> Array:
    """The Gibbs weights or their logarithms, without the error."""

    def kernel(layout: Layout, candidates: Candidates, inv_temp: Array) -> Array:
        tile, has_prior = Tile(candidates, layout), candidates.weights is not None
        # Any guard would split the one pass. Without them, an empty row is NaN and is run again.
        is_unguarded = layout.retries_nan and candidates.where is None
        if is_unguarded:
            costs = candidates.signed(candidates.costs)
            penalized = costs + tile.if_present(tile.weighted(0), jnp.inf) if has_prior else costs
            tile.gap = costs - layout.min(penalized)
        else:
            tile = tile.with_absent_as_infinite()
        tile, sums = _with_sums(tile, inv_temp, normalize=False)
        exponent = _exponent(tile, inv_temp)
        # The abs hides the product from the sum, as in `Layout.dot`.
        terms = jnp.abs(tile.weighted(exp(exponent))) if has_prior else exp(exponent)
        total = sums.partition if sums else layout.inner_sum(terms)
        total = total if is_unguarded else jnp.where(total == 0, 1, total)
        if as_logs:
            return (exponent + tile.log_mass if has_prior else exponent) - log(total)
        return divide(terms, total)

    inv_temp = jnp.where(inv_temp >= 0, _flushed(inv_temp), jnp.nan)
    return tile.layout.with_infinite_differences(kernel, tile.candidates, inv_temp)


def _with_sums(tile: Tile, inv_temp: Array, normalize: bool) -> tuple[Tile, Sums | None]:
    """The tile and all its sums, if the layout can take those while it looks for the best cost."""
    signed = tile.candidates.signed
    operands = signed(tile.candidates.costs), tile.mass, inv_temp
    sums = tile.layout.sums_at_once(*operands, normalize=normalize, scale=tile.scale)
    return Tile(tile.candidates, tile.layout, signed(sums.least)) if sums else tile, sums


def _weighted_terms(
    layout: Layout, candidates: Candidates, best: Array, inv_temp: Array
) -> tuple[Array, Array]:
    """Σ mass·exp(−λδ), and its terms."""
    tile = Tile(candidates, layout, best)
    terms = exp(_exponent(tile, inv_temp))
    return _partition(tile, terms), terms if candidates.weights is None else tile.weighted(terms)


def _partition(tile: Tile, terms: Array) -> Array:
    return tile.layout.sum(terms) if tile.candidates.weights is None else tile.sum(terms)


def _flushed(inv_temp: Array) -> Array:
    """Sets a subnormal λ to 0. Hardware may multiply by it as by 0, yet compare it as positive."""
    return jnp.where(jnp.abs(inv_temp) < jnp.finfo(inv_temp.dtype).tiny, 0, inv_temp)


def _finish(
    tile: Tile, inv_temp: Array, log_ratio: Array, least: float, normalize: bool, sums: Sums | None
) -> Relaxation:
    """From λ·error as the first pass found it, which is accurate from `least` up."""
    is_accurate = (log_ratio >= least) & jnp.isfinite(tile.best)
    if tile.candidates.where is not None:  # Masks often leave one candidate, or none.
        is_exact = tile.is_empty()
        if tile.candidates.weights is None:
            is_exact |= tile.total == 1
        is_exact &= ~jnp.isnan(log_ratio)
        is_accurate, log_ratio = is_accurate | is_exact, jnp.where(is_exact, 0, log_ratio)
    is_ordinary = is_accurate & (inv_temp > 0) & (inv_temp < jnp.inf)

    def with_error(tile: Tile, error: Array) -> Relaxation:
        value = tile.best + tile.candidates.signed(error if normalize else -error)
        return Relaxation(value, error, jnp.broadcast_to(tile.best, error.shape))

    def plain(tile: Tile, inv_temp: Array, log_ratio: Array, _: Array) -> Relaxation:
        return with_error(tile, divide(log_ratio, inv_temp))

    def careful(tile: Tile, inv_temp: Array, log_ratio: Array, is_ordinary: Array) -> Relaxation:
        error, invalid = _special_error(tile, inv_temp, normalize, sums)
        error = jnp.where(is_ordinary, divide(log_ratio, inv_temp), error)
        result = jax.tree.map(lambda x: jnp.where(invalid, jnp.nan, x), with_error(tile, error))
        if not tile.candidates.allows_overflow:
            return result
        limit = _overflowed(tile, inv_temp, log_ratio, normalize)
        return jax.tree.map(functools.partial(jnp.where, tile.has_overflowed()), limit, result)

    found = inv_temp, log_ratio, is_ordinary
    return tile.only_if(~is_ordinary, careful, *found, otherwise=plain, has_temporaries=False)


def _overflowed(tile: Tile, inv_temp: Array, log_ratio: Array, normalize: bool) -> Relaxation:
    """The limit where the best cost is −inf: only the candidates of that cost have a term."""

    def from_ties(tile: Tile) -> Array:
        costs = tile.candidates.costs
        is_tied = (costs == tile.best).astype(tile.dtype)
        ties = tile.sum(jnp.where(jnp.isnan(costs), jnp.nan, is_tied))
        return log(divide(tile.total, ties) if normalize else ties)

    # A careful first pass has found it already. A quick one has met inf − inf.
    nats = tile.layout.first_attempt(
        lambda: log_ratio if tile.in_logs else tile.only_if(tile.has_overflowed(), from_ties),
        lambda: log_ratio,
    )
    invalid = jnp.isnan(nats) | ~(inv_temp >= 0)
    best, error = (
        jnp.where(invalid, jnp.nan, x) for x in (tile.best, over_inv_temp(nats, inv_temp))
    )
    return Relaxation(best, error, best)


def _special_error(
    tile: Tile, inv_temp: Array, normalize: bool, sums: Sums | None
) -> tuple[Array, Array]:
    """The error for Z near 1, λ at 0 or inf, or an empty instance; and which rows are invalid."""
    at_zero, rate = inv_temp == 0, jnp.where(_at_limit(inv_temp), 1, inv_temp)
    is_zero = tile.is_empty() | (inv_temp == jnp.inf)
    log_ratio = _log_ratio_near_one(tile, _exponent(tile, inv_temp), normalize, sums)
    if normalize:  # Where λδ underflows, the error is the mean excess.
        linear = (log_ratio < _underflow(tile)) & ~is_zero
        limit = (
            tile.mean_of_scaled(sums.excess)
            if sums
            else tile.only_if(at_zero | linear, Tile.mean_excess)
        )
        use_limit = at_zero | (linear & (rate * limit < 2 * _underflow(tile)))
    else:
        has_several = sums.small > 0 if sums else tile.only_if(at_zero, _has_several_finite)
        limit = jnp.where(has_several, jnp.inf, 0)
        use_limit = at_zero
    error = jnp.where(is_zero, 0, jnp.where(use_limit, limit, divide(log_ratio, rate)))
    return error, tile.is_invalid(log_ratio) | ~(inv_temp >= 0)


def _log_ratio_near_one(tile: Tile, exponent: Array, normalize: bool, sums: Sums | None) -> Array:
    """λ·error, from a sum that leaves out the 1."""
    if normalize:
        shortfall = sums.small if sums else tile.sum(expm1(exponent))
        return -log1p(jnp.maximum(divide(shortfall, tile.total), -1))
    # A sum this near 1 has a single minimiser, whose term the sign removes.
    return log1p(sums.small if sums else tile.layout.dot(jnp.sign(tile.gap), exp(exponent)))


def _at_limit(inv_temp: Array) -> Array:
    return (inv_temp == 0) | (inv_temp == jnp.inf)


def _is_short(tile: Tile) -> bool:
    known = isinstance(tile.length, int)  # It is symbolic under some exports.
    return known and tile.length <= _FEW_CANDIDATES and tile.candidates.weights is None


def _underflow(tile: Tile) -> float:
    info = jnp.finfo(tile.dtype)
    return float(info.tiny / info.eps) * 1024


def _exponent(tile: Tile, inv_temp: Array) -> Array:
    """−λδ, with its limits at λ = 0 and λ = inf but no select."""
    # Multiplying twice by the least or the largest float takes any δ to its limit, without 0·inf.
    # The abs keeps XLA from multiplying the two factors first.
    info = jnp.finfo(tile.dtype)
    extreme = jnp.where(inv_temp == 0, info.tiny, info.max)
    first, second = (jnp.where(_at_limit(inv_temp), extreme, x) for x in (inv_temp, 1))
    return jnp.abs(first * tile.gap) * -second


def _has_several_finite(tile: Tile) -> Array:
    return tile.sum((tile.excess < jnp.inf).astype(tile.dtype)) > 1
