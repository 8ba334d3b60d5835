"""The soft-min, its Gibbs weights and its error."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jsoftmin._base.checks import Axis, Values
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.gibbs import relax
from jsoftmin._softmin.weights import weights_of


def softmin(
    costs: Values,
    inv_temp: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    keepdims: bool = False,
    normalize: bool = True,
) -> Array:
    """The entropic soft minimum, D = −log(Σ w·exp(−λρ))/λ.

    It falls from the prior mean at λ = 0 to the minimum at λ = inf. So it lies *above* the minimum,
    and may be positive while a cost is negative. For a barrier function or any other test that all
    costs are positive, pass ``normalize=False``.

    Args:
      costs: The costs ρ. Each slice along `axis` is one instance.
      inv_temp: λ ≥ 0, the reciprocal of the temperature. A scalar, or one for each instance.
      axis: The axis of the candidates, or a tuple of axes that hold them together.
      weights: The prior w, non-negative and normalised here. It is 1-D along `axis`, or
        broadcasts to `costs`. The default is uniform.
      log_weights: log w, in place of `weights`, for a prior of any range. −inf is weight 0.
      where: A Boolean mask that broadcasts to `costs`. A masked candidate does not exist.
      maximize: Take the soft maximum, which mirrors every sign and infinity.
      keepdims: Keep `axis`, with length 1.
      normalize: If false, drop the 1/N. That plain log-sum-exp lies below the minimum.

    Returns:
      One value an instance, in the type of `costs`.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(f"{jsm.softmin([0.0, 1.0, 2.0], 2.0):.4f}")
      0.4778
      >>> print(jsm.softmin([0.0, 1.0, 2.0], 0.0))
      1.0
    """
    given = check_arguments(
        costs,
        axis,
        weights,
        log_weights,
        where,
        maximize,
        normalize,
        keep_level=True,
        is_read_once=True,
    )
    return _softmin(given, given.check_inv_temp(inv_temp), bool(keepdims), bool(normalize))


def mellowmax(
    values: Values,
    inv_temp: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    keepdims: bool = False,
    normalize: bool = True,
) -> Array:
    """The soft maximum log(Σ w·exp(λv))/λ: `softmin` with ``maximize=True``.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(f"{jsm.mellowmax([0.0, 1.0, 2.0], 2.0):.4f}")
      1.5222
    """
    given = check_arguments(
        values,
        axis,
        weights,
        log_weights,
        where,
        True,
        normalize,
        keep_level=True,
        is_read_once=True,
    )
    return _softmin(given, given.check_inv_temp(inv_temp), bool(keepdims), bool(normalize))


def gibbs_weights(
    costs: Values,
    inv_temp: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> Array:
    """The Gibbs distribution p ∝ w·exp(−λρ), which is also the gradient of `softmin`.

    The arguments are those of `softmin`. The result has the shape and type of `costs`.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(jsm.gibbs_weights([0.0, 0.0, 5.0], float("inf"), weights=[1, 3, 4]))
      [0.25 0.75 0.  ]
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, is_read_once=True)
    return _weights(given, given.check_inv_temp(inv_temp), False)


def log_gibbs_weights(
    costs: Values,
    inv_temp: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> Array:
    """The logarithm of `gibbs_weights`, which stays accurate where the weights underflow.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(jsm.log_gibbs_weights([0.0, 1.0], 1000.0)[1])
      -1000.0
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, is_read_once=True)
    return _weights(given, given.check_inv_temp(inv_temp), True)


def relaxation_error(
    costs: Values,
    inv_temp: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    normalize: bool = True,
) -> Array:
    """The error |D − min ρ| of `softmin`, computed from the excess costs so that nothing cancels.

    The arguments are those of `softmin`. The result is float32 for half-precision costs.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(f"{jsm.relaxation_error([1e6, 1e6 + 1], 1000.0):.4e}")
      6.9315e-04
    """
    given = check_arguments(
        costs, axis, weights, log_weights, where, maximize, normalize, is_read_once=True
    )
    return _error(given, given.check_inv_temp(inv_temp), bool(normalize))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _softmin(given: Arguments, inv_temp: Array, keepdims: bool, normalize: bool) -> Array:
    candidates = given.candidates(allows_overflow=True)
    value = relax(candidates, candidates.per_instance(inv_temp), normalize=normalize).value
    value = jnp.expand_dims(value[..., 0], given.axis if keepdims else ())
    return value.astype(given.costs.dtype)


@functools.partial(jax.jit, static_argnums=2)
def _weights(given: Arguments, inv_temp: Array, log: bool) -> Array:
    candidates = given.candidates(allows_overflow=True)
    weights = weights_of(candidates, candidates.per_instance(inv_temp), log)
    return given.restore_axis(weights).astype(given.costs.dtype)


@functools.partial(jax.jit, static_argnums=2)
def _error(given: Arguments, inv_temp: Array, normalize: bool) -> Array:
    candidates = given.candidates(allows_overflow=True)
    return relax(candidates, candidates.per_instance(inv_temp), normalize=normalize).error[..., 0]
