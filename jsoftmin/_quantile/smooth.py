"""A conformal quantile whose gradient is shared among the scores near its rank."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.elementary import divide, ratio
from jsoftmin._backend.mesh import AxisName, axis_names, count
from jsoftmin._backend.selection import kth_smallest
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._quantile.rule import Rule, check_rule


def smooth_quantile(
    scores: Values,
    alpha: ArrayLike | Fraction,
    *,
    where: Values | None = None,
    bandwidth: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The mean of the scores around the conformal rank. It carries **no coverage guarantee**.

    With s₁ ≤ … ≤ sₙ and k = `conformal_rank`, it is (s_{k−m} + … + s_{k+m})/(2m + 1). Train
    through it, where `conformal_quantile` would send the whole gradient to one score, and then
    calibrate with that. It follows any shift and change of units, and takes O(n) work and no sort.

    Args:
      scores: The scores. All axes are pooled.
      alpha: As in `calibrate`.
      where: A Boolean mask that broadcasts to `scores`. Masked scores do not count.
      bandwidth: m as a share of n, a scalar in [0, 1]; 0 gives `conformal_quantile`. By default m
        is min(d/2, d^0.8), rounded down, with d ranks between k and the nearer end, so that
        outliers stay out. The window always narrows to stay centred and hold only finite scores.
      axis_name: As in `calibrate`.

    Returns:
      The mean; s_k if that is infinite; +inf if k > n; NaN if any score is NaN. It is continuous
      and piecewise linear in finite scores. Its gradient is non-negative, sums to 1 and is equal
      among ties, or is 0 if the result is not finite.

    Examples:
      >>> import jax, jax.numpy as jnp, jsoftmin as jsm
      >>> scores = jnp.array([0.0, 1, 2, 3, 4, 5, 9, 20, 1000])
      >>> print(jsm.conformal_quantile(scores, 0.4), jsm.smooth_quantile(scores, 0.4))
      5.0 6.0
      >>> print(3 * jax.grad(jsm.smooth_quantile)(scores, 0.4))
      [0. 0. 0. 0. 1. 1. 1. 0. 0.]
    """
    array = checks.as_floats("scores", scores)
    rule = check_rule(array.shape, alpha, axis_name=axis_name)
    mask = checks.check_mask(where, array.shape, "scores")
    width = None if bandwidth is None else _check_bandwidth(bandwidth)
    return rule.level.each(
        lambda level: _smooth_quantile(array, mask, Rule(level, rule.pool), width)
    )


def _check_bandwidth(bandwidth: ArrayLike) -> Array:
    array = checks.as_scalar("bandwidth", bandwidth)
    rule = "a share of the ranks from 0 to 1, such as 0.05"
    share = checks.checked_floats("bandwidth", array, lambda x: (x >= 0) & (x <= 1), rule)
    return share.astype(jnp.float32)


@jax.jit
def _smooth_quantile(
    scores: Array, where: Array | None, rule: Rule, bandwidth: Array | None
) -> Array:
    tally = functools.partial(count, axis_name=rule.pool.axis_name)
    counted = jnp.ones_like(scores, bool) if where is None else where | jnp.zeros_like(scores, bool)
    moving = jnp.where(counted, scores.astype(checks.working_dtype(scores.dtype)), jnp.inf)
    fixed = lax.stop_gradient(moving)

    n = tally(counted)
    rank = rule.level.rank(n, None)
    room = jnp.minimum(rank - 1 - tally(fixed == -jnp.inf), tally(fixed < jnp.inf) - rank)
    reach = jnp.maximum(jnp.minimum(_half_width(n, rank, bandwidth), room), 0)
    first, last = rank - reach, rank + reach
    select = functools.partial(kth_smallest, fixed, axis_name=rule.pool.axis_name)
    low, high = jax.vmap(select)(jnp.stack([first, last]))

    invalid = (tally(jnp.isnan(fixed)) > 0) | ~rule.level.is_valid
    if bandwidth is not None:
        invalid |= jnp.isnan(bandwidth)
    is_finite = (room >= 0) & ~invalid

    def share(edge: Array) -> Array:
        """The part of the scores tied at an edge that lies in the window."""
        below, through = tally(fixed < edge), tally(fixed <= edge)
        inside = jnp.minimum(through, last) - jnp.maximum(below, first - 1)
        return ratio(inside.astype(fixed.dtype), (through - below).astype(fixed.dtype))

    weight = jnp.where(fixed == low, share(low), jnp.where(fixed == high, share(high), 1))
    weight = divide(weight, (2 * reach + 1).astype(fixed.dtype))
    # Offsets from the window's middle cannot overflow, and are exactly 0 in a window of ties.
    middle = jnp.where(low == high, low, low / 2 + high / 2)
    in_window = (fixed >= low) & (fixed <= high) & is_finite
    offset = jnp.sum(jnp.where(in_window, weight * (moving - middle), 0))
    offset = lax.psum(offset, axis_names(rule.pool.axis_name))
    return jnp.where(invalid, jnp.nan, middle + offset).astype(scores.dtype)


def _half_width(n: Array, rank: Array, bandwidth: Array | None) -> Array:
    if bandwidth is not None:
        return jnp.round(lax.stop_gradient(bandwidth) * n.astype(jnp.float32)).astype(jnp.int32)
    to_end = jnp.maximum(jnp.minimum(rank - 1, n - rank), 0)
    # The margin keeps a whole power, such as 32^0.8, from rounding down on some devices.
    power = to_end.astype(jnp.float32) ** 0.8 * (1 + 2.0**-20)
    return jnp.minimum(to_end // 2, power.astype(jnp.int32))
