"""The core's functions of costs, composed over the blocks of a lazy matrix."""

import dataclasses
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.mesh import AxisName
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._calibrate.conclude import Calibration, conclude
from jsoftmin._calibrate.coverage import MEASURES_ONLY, measure, share_covered
from jsoftmin._calibrate.scores import Scores, refuse_bad_costs, thresholds_and_counted
from jsoftmin._quantile.pool import Pool, check_pool
from jsoftmin._quantile.rule import Rule, check_rule
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._softmin.gibbs import relax
from jsoftmin._threshold.goal import Goal, check_goal
from jsoftmin._threshold.implicit import as_root
from jsoftmin._threshold.threshold import PER_INSTANCE
from jsoftmin.pairwise._matrix import Matrix, PairFunction, check_matrix, in_two_passes


def pairwise_softmin(
    cost_fn: PairFunction,
    x: Any,
    y: Any,
    inv_temp: Values,
    *,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | PairFunction | None = None,
    maximize: bool = False,
    normalize: bool = True,
) -> Array:
    """D[i] = −log(Σ_j w[j]·exp(−λ·cost_fn(x[i], y[j])))/λ, without storing the n × m costs.

    It equals `softmin` of the full matrix. A pair that is masked or costs +inf reaches no gradient,
    even if its points hold NaN or `cost_fn` has no derivative there. Arguments not listed below are
    those of `softmin`.

    Args:
      cost_fn: Maps one point of `x` and one of `y` to a scalar. Derivatives reach whatever it
        closes over.
      x: The n instances: an array, or a pytree of arrays, with a leading axis of length n.
      y: The m candidates, likewise.
      inv_temp: λ ≥ 0. A scalar, or one for each instance.
      weights: The prior w. It is 1-D over `y`, or broadcasts to (n, m).
      where: A Boolean mask that broadcasts to (n, m), or a function ``where(x[i], y[j])``.

    Returns:
      One value for each point of `x`, in the type of the costs.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jsoftmin as jsm
      >>> x, y = jnp.array([0.0, 5.0]), jnp.array([0.0, 1.0, 2.0])
      >>> values = jsm.pairwise_softmin(lambda a, b: jnp.abs(a - b), x, y, 2.0)
      >>> print(f"{values[0]:.4f} {values[1]:.4f}")
      0.4778 3.4778
    """
    matrix = check_matrix(cost_fn, x, y, weights, log_weights, where, maximize, normalize)
    return _softmin(matrix, matrix.outline.check_inv_temp(inv_temp), bool(normalize))


def gibbs_mean(
    cost_fn: PairFunction,
    x: Any,
    y: Any,
    values: Values,
    inv_temp: Values,
    *,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | PairFunction | None = None,
    maximize: bool = False,
) -> Array:
    """Σ_j p[i, j]·values[j], for the `jsoftmin.gibbs_weights` p of each row of the matrix.

    This is kernel regression, a step of mean shift, or attention. `values` has shape
    ``(m, *features)``, and the other arguments are those of `pairwise_softmin`.

    Returns:
      An array of shape ``(n, *features)``. A row with no finite candidate is 0. A candidate of
      weight 0 may have any values. If another has one that is not finite, the whole row is NaN.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jsoftmin import pairwise
      >>> x, y = jnp.array([0.0, 0.5]), jnp.array([0.0, 1.0])
      >>> means = pairwise.gibbs_mean(lambda a, b: (a - b) ** 2, x, y, [10.0, 20.0], 2.0)
      >>> print(f"{means[0]:.2f} {means[1]:.2f}")
      11.19 15.00
    """
    matrix = check_matrix(cost_fn, x, y, weights, log_weights, where, maximize, True)
    array = checks.as_floats("values", values)
    if array.shape[:1] != matrix.shape[1:]:
        raise ValueError(
            f"values has shape {array.shape}, and y has {matrix.shape[1]} points. Give one entry "
            "of the first axis for each of them."
        )
    return _gibbs_mean(matrix, array, matrix.outline.check_inv_temp(inv_temp))


@checks.refuses(**PER_INSTANCE)
def threshold(
    cost_fn: PairFunction,
    x: Any,
    y: Any,
    tol: Values | None = None,
    *,
    rtol: Values | None = None,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | PairFunction | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
) -> Array:
    """`jsoftmin.threshold` of each row of the matrix, over all its candidates.

    The arguments are those of `pairwise_softmin` and `jsoftmin.threshold`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jsoftmin import pairwise
      >>> x, y = jnp.array([0.0, 0.5]), jnp.array([0.0, 1.0])
      >>> found = pairwise.threshold(lambda a, b: jnp.abs(a - b), x, y, 0.1)
      >>> print(f"{found[0]:.2f} {found[1]:.2f}")
      6.92 0.00
    """
    matrix = check_matrix(cost_fn, x, y, weights, log_weights, where, maximize, normalize)
    return _threshold(matrix, check_goal(matrix.outline, tol, rtol, criterion, normalize))


def calibrate(
    cost_fn: PairFunction,
    x: Any,
    y: Any,
    tol: Values | None = None,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    rtol: Values | None = None,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | PairFunction | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
    confidence: ArrayLike | None = None,
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    test_weight: Values | None = None,
    axis_name: AxisName = None,
) -> Calibration:
    """`jsoftmin.calibrate` over the rows of the matrix.

    The guarantee is for a new point, exchangeable with those of `x`, against the same `y`. The
    arguments are those of `pairwise_softmin` and `jsoftmin.calibrate`. A derivative evaluates
    only the rows selected.

    Raises:
      ValueError: If a cost is NaN or −inf. Under jit, `inv_temp` is NaN instead.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jsoftmin import pairwise
      >>> x, y = jnp.arange(1, 20) / 50, jnp.array([0.0, 1.0])
      >>> result = pairwise.calibrate(lambda a, b: a * b, x, y, tol=0.1)
      >>> print(f"{result.inv_temp:.2f} of {result.worst_case:.2f}, rank {result.rank}")
      5.74 of 6.93, rank 18
    """
    matrix = check_matrix(cost_fn, x, y, weights, log_weights, where, maximize, normalize)
    goal = check_goal(matrix.outline, tol, rtol, criterion, normalize)
    options = confidence, groups, num_groups, sample_weight, test_weight, axis_name
    result, roots = _calibrate(matrix, goal, check_rule(matrix.shape[:1], alpha, *options))
    if checks.has_known_nan(result.inv_temp):
        _refuse_bad_pair(matrix, roots)
    return result


@checks.refuses(confidence=MEASURES_ONLY)
def coverage(
    cost_fn: PairFunction,
    x: Any,
    y: Any,
    inv_temp: Values,
    tol: Values | None = None,
    *,
    rtol: Values | None = None,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | PairFunction | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`jsoftmin.coverage`: the share of the rows whose error at `inv_temp` is at most `tol`.

    The arguments are those of `pairwise_softmin` and `jsoftmin.coverage`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jsoftmin import pairwise
      >>> x, y = jnp.array([0.1, 1.0]), jnp.array([0.0, 1.0])
      >>> print(pairwise.coverage(lambda a, b: a * b, x, y, 2.0, tol=0.1))
      0.5
    """
    matrix = check_matrix(cost_fn, x, y, weights, log_weights, where, maximize, normalize)
    pool = check_pool(matrix.shape[:1], groups, num_groups, sample_weight, axis_name)
    goal = check_goal(matrix.outline, tol, rtol, criterion, normalize)
    return _coverage(matrix, matrix.outline.check_inv_temp(inv_temp), goal, pool)


@functools.partial(jax.jit, static_argnums=2)
def _softmin(matrix: Matrix, inv_temp: Array, normalize: bool) -> Array:
    def kernel(block: Candidates, inv_temp: Array) -> Array:
        block = dataclasses.replace(block, allows_overflow=True)
        return relax(block, block.per_instance(inv_temp), normalize=normalize).value

    return _each_row(kernel, matrix, inv_temp).astype(matrix.dtype)


@jax.jit
def _gibbs_mean(matrix: Matrix, values: Array, inv_temp: Array) -> Array:
    def kernel(block: Candidates, inv_temp: Array, columns: Array) -> Array:
        block = dataclasses.replace(block, allows_overflow=True)
        weights = relax(block, block.per_instance(inv_temp), with_weights=True).weights
        return jnp.dot(weights, columns, precision="highest")

    dtype, features = jnp.result_type(matrix.dtype, values), values.shape[1:]
    columns = values.reshape(values.shape[0], math.prod(features)).astype(
        checks.working_dtype(dtype)
    )
    # A product would spread 0·NaN to every row, so a last column marks such values instead.
    is_bad = ~jnp.isfinite(columns).all(1, keepdims=True)
    columns = jnp.concatenate([jnp.where(is_bad, 0, columns), is_bad.astype(columns.dtype)], 1)
    means = _each_row(kernel, dataclasses.replace(matrix, values=columns), inv_temp)
    means = jnp.where(means[:, -1:] > 0, jnp.nan, means[:, :-1])
    return means.reshape(matrix.shape[0], *features).astype(dtype)


def _each_row(kernel: Callable[..., Array], matrix: Matrix, inv_temp: Array) -> Array:
    return in_two_passes(
        lambda matrix, inv_temp: matrix.map(kernel, inv_temp),
        lambda matrix, inv_temp: matrix.map_with_derivatives(kernel, inv_temp),
        matrix,
        inv_temp,
    )


def _as_root(block: Candidates, goal: Goal, roots: Array) -> Array:
    return as_root(goal.criterion.value, block, goal.tolerance(block), roots[:, None])


@jax.jit
def _threshold(matrix: Matrix, goal: Goal) -> Array:
    return in_two_passes(
        lambda matrix, goal, roots: roots,
        lambda matrix, goal, roots: matrix.map_with_derivatives(_as_root, goal, roots),
        matrix,
        goal,
        matrix.map(lambda block, goal: thresholds_and_counted(block, goal)[0], goal),
    )


@jax.jit
def _calibrate(matrix: Matrix, goal: Goal, rule: Rule) -> tuple[Calibration, Array]:
    roots, counted = matrix.map(thresholds_and_counted, goal)
    scores = Scores(roots, counted, goal.worst_case(matrix.outline), goal.criterion.limits_above)

    def differentiable_where_selected(matrix: Matrix, goal: Goal, *fixed: Any) -> Array:
        scores, rule = lax.stop_gradient(fixed)

        def selected(values: Array) -> Array:
            return conclude(dataclasses.replace(scores, values=values), rule).inv_temp

        found, backward = jax.vjp(selected, scores.values)
        only = backward(jnp.ones_like(found))[0] != 0, found.size
        return matrix.map_with_derivatives(_as_root, goal, scores.values, only=only)

    if matrix.shape[0] != 0:
        values = in_two_passes(
            lambda matrix, goal, scores, rule: scores.values,
            differentiable_where_selected,
            matrix,
            goal,
            *lax.stop_gradient((scores, rule)),
        )
        scores = dataclasses.replace(scores, values=values)
    return conclude(scores, rule), roots


@jax.jit
def _coverage(matrix: Matrix, inv_temp: Array, goal: Goal, pool: Pool) -> Array:
    return share_covered(goal.criterion, *matrix.map(measure, inv_temp, goal), pool)


def _refuse_bad_pair(matrix: Matrix, roots: Array) -> None:
    """Raises if the first instance with no threshold has a cost of NaN or −inf."""
    if not any(map(checks.is_traced, jax.tree.leaves((matrix, roots)))):
        i = int(np.isnan(roots).argmax())
        row = jax.device_get(matrix).row(i)
        refuse_bad_costs(row, lambda value, _, j: f"cost_fn(x[{i}], y[{j}]) is {value}")
