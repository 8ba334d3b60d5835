"""Conformal risk control: a bound on the expected error."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, over_inv_temp
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._calibrate.mean import falling_root, mean_value
from jsoftmin._calibrate.scores import or_raise
from jsoftmin._criteria import get_criterion
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._quantile.rank import check_count
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._threshold.goal import certain_inv_temp


def calibrate_risk(
    costs: Values,
    tol: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
) -> Array:
    """A λ at which the *expected* error of a new instance is at most `tol`.

    This is conformal risk control: the smallest λ with (Σ E(λ) + b(λ))/(n + 1) ≤ τ, where the sum
    is over the n instances, and the envelope b(λ) = log(1/w_min)/λ stands for the new one. The
    expectation is over the calibration set and a new instance exchangeable with it. Arguments not
    listed below are those of `calibrate`.

    Args:
      tol: The bound τ > 0 on the expected error, a scalar.
      weights: The prior. In either form, it must be the same for every instance.
      criterion: ``"error"`` or ``"regret"``.

    Returns:
      A scalar from B/(n + 1) to the worst case B, on the safe side, with implicit derivatives.

    Raises:
      ValueError: As `calibrate` does, and where no envelope falls with λ.

    References:
      Angelopoulos, Bates, Fisch, Lei and Schuster (2024), *Conformal risk control*.

    Examples:
      >>> import jsoftmin as jsm
      >>> costs = [[0.0, gap / 50] for gap in range(1, 20)]
      >>> print(f"{jsm.calibrate_risk(costs, tol=0.1):.2f}")
      2.01
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, normalize)
    check_count(math.prod(given.batch_shape))
    chosen = get_criterion(criterion, normalize)
    if not chosen.is_cost_error:
        raise ValueError(
            f"criterion={criterion!r} has no envelope, a worst case that falls with λ, for the "
            "risk to stay under. Use 'error' or 'regret', or jsm.calibrate."
        )
    if given.varies_by_instance(given.prior_batch_shape):
        raise ValueError(
            "weights vary by instance, so nothing bounds a new instance's error in advance. Give "
            "one 1-D prior for all instances, or use jsm.calibrate."
        )
    tolerance = checks.as_scalar("tol", given.check_tol(tol), "It bounds one expectation.")
    return or_raise(given, _calibrate_risk(given, tolerance, chosen))


@functools.partial(jax.jit, static_argnums=2)
def _calibrate_risk(given: Arguments, tol: Array, criterion: Criterion) -> Array:
    candidates, nats = given.candidates(), certain_inv_temp(given, jnp.ones(()))
    tol = tol.astype(candidates.costs.dtype)

    def risk(operands: tuple[Candidates, Array], inv_temp: Array) -> Array:
        mean, n = mean_value(criterion, operands[0], inv_temp)
        n = n.astype(mean.dtype)
        return mean * divide(n, n + 1) + divide(over_inv_temp(operands[1], inv_temp), n + 1)

    return falling_root(risk, (candidates, nats), tol, certain_inv_temp(given, tol))
