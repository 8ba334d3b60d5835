"""Optax pieces: a floor under a learned inverse temperature, and an annealing schedule."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jsoftmin import layer
from jsoftmin._backend.elementary import log
from jsoftmin._backend.rounding import rounded
from jsoftmin._base import checks
from jsoftmin._base.arrays import is_positive_and_finite
from jsoftmin._base.export import exportable
from jsoftmin._base.sums import Sum, total
from jsoftmin._calibrate.conclude import Calibration

__all__ = ["KeepCalibratedState", "anneal_to_calibrated", "keep_calibrated"]

_Path = tuple[str, ...]

_ROUNDING = 4  # In units of the type's epsilon. It covers our log, and the exp that undoes it.


@exportable
class KeepCalibratedState(NamedTuple):
    """All that `keep_calibrated` remembers.

    Attributes:
      floors: The last usable floor of each selected parameter, by its dotted path. It is a plain
        λ, also for a logarithmic parameter, and 0 until there is one.
      num_rejected: The steps at which some floor was not usable, an int32.
    """

    floors: Any
    num_rejected: Array


def keep_calibrated(
    calibrated: Any = None,
    *,
    name: str | Sequence[str] = ("log_inv_temp", "inv_temp"),
    log: bool | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a learned inverse temperature at or above the calibrated one. Chain it last.

    It raises an update u to max(u, λ* − λ), or to max(u, log λ* − log λ), rounded so that the bound
    holds exactly after `optax.apply_updates`. The error falls as λ rises, so any λ ≥ λ* covers at
    least the instances that λ* does. Other parameters' updates pass through.

    Call it as ``update(updates, state, params, calibrated=...)``. A floor that is NaN, infinite or
    too large for the parameter's type leaves the last usable one in force, and is counted.

    Args:
      calibrated: The floor for steps that pass none. It is a number, an array that broadcasts to
        the parameter, a `Calibration` or a `layer.State`; or a dict of these by layer, either
        nested like the parameters or with dotted keys; or ``nnx.state(model, TemperatureStat)``.
        A floor is always λ, never its logarithm.
      name: The name of the parameters to bound, or several names, at any depth of the tree.
      log: Whether they hold log λ. By default, those whose name starts with ``log``.

    Returns:
      The transformation. Its state is a `KeepCalibratedState`.

    Examples:
      >>> import optax
      >>> optimizer = optax.chain(optax.sgd(1.0), keep_calibrated())
      >>> params, grads = {"inv_temp": 3.0, "w": 3.0}, {"inv_temp": 2.5, "w": 2.5}
      >>> updates, _ = optimizer.update(grads, optimizer.init(params), params, calibrated=2.0)
      >>> print(*optax.apply_updates(params, updates).values())
      2.0 0.5
    """
    names = tuple(name) if isinstance(name, tuple | list) else (name,)
    if not all(isinstance(x, str) for x in names):
        raise TypeError(f"name must be a parameter's name or several names, got {name!r}.")
    default = calibrated

    def is_parameter(keys: Any, node: Any) -> bool:
        """A framework may keep a named array in a box, which adds nothing to its path."""
        is_named = bool(set(_path(keys[-1:])) & set(names))
        is_container = isinstance(node, Mapping | list | tuple)
        return is_named and not is_container and len(jax.tree.leaves(node)) == 1

    def select(params: Any) -> dict[_Path, Array]:
        nodes = jax.tree.leaves_with_path(params, is_parameter, is_leaf_takes_path=True)
        leaves = {_path(keys): _only_leaf(node) for keys, node in nodes}
        chosen = {path: jnp.asarray(x) for path, x in leaves.items() if set(path) & set(names)}
        if not chosen:
            found = [".".join(path) for path in leaves]
            raise ValueError(
                f"keep_calibrated found no parameter named {' or '.join(map(repr, names))} among "
                f"{found[:8]}{' and more' * (len(found) > 8)}. Make the layer's temperature "
                "learned, or pass your parameter's name as `name`."
            )
        for path, leaf in chosen.items():
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise TypeError(f"Parameter {'.'.join(path)} must be a float, got {leaf.dtype}.")
        return chosen

    def is_log(path: _Path) -> bool:
        return [x for x in path if x in names][-1].startswith("log") if log is None else log

    def init(params: Any) -> KeepCalibratedState:
        zero = jnp.zeros((), jnp.int32)
        if not jax.tree.leaves(params):  # `optax.tree_map_params` calls `init` with an empty tree.
            return KeepCalibratedState(zero, zero)
        floors = {
            ".".join(path): jnp.zeros_like(leaf, checks.working_dtype(leaf.dtype))
            for path, leaf in select(params).items()
        }
        return KeepCalibratedState(floors, zero)

    def update(
        updates: Any, state: Any, params: Any = None, *, calibrated: Any = None, **_: Any
    ) -> tuple[Any, KeepCalibratedState]:
        if params is None:
            raise ValueError("keep_calibrated needs params. Call update(updates, state, params).")
        if calibrated is None and default is None:
            raise ValueError(
                "keep_calibrated has no floor. Call update(..., calibrated=inv_temp), or give a "
                "fixed one as keep_calibrated(inv_temp)."
            )
        floors, targets, rejected = {}, {}, jnp.zeros((), bool)
        chosen, given = select(params), _by_layer(default if calibrated is None else calibrated)
        for path, leaf in chosen.items():
            key, floor = ".".join(path), _check_floor(_floor_of(path, given))
            checks.check_broadcasts("calibrated", floor.shape, leaf.shape, f"the shape of {key}")
            floor = rounded(floor, checks.working_dtype(leaf.dtype), up=True)
            usable = (floor >= 0) & (_as_parameter(floor, leaf.dtype, is_log(path)) < jnp.inf)
            floors[key] = jnp.where(usable, floor, state.floors[key])
            targets[path] = _as_parameter(floors[key], leaf.dtype, is_log(path))
            rejected |= ~jnp.all(usable)

        def bound(keys: Any, node: Any) -> Any:
            if (path := _path(keys)) not in chosen:
                return node
            return jax.tree.map(lambda step: _raise_to(targets[path], chosen[path], step), node)

        count = jnp.where(rejected, optax.safe_increment(state.num_rejected), state.num_rejected)
        updates = jax.tree.map_with_path(
            bound, updates, is_leaf=is_parameter, is_leaf_takes_path=True
        )
        return updates, KeepCalibratedState(floors, count)

    return optax.GradientTransformationExtraArgs(init, update)


def anneal_to_calibrated(
    calibrated: ArrayLike | Calibration,
    transition_steps: ArrayLike,
    *,
    start_ratio: ArrayLike = 0.1,
    transition_begin: ArrayLike = 0,
) -> optax.Schedule:
    """A geometric schedule λ*·r^(1 − t/T) for the inverse temperature, exactly λ* from t = T on.

    Its start is a share of its end, so it follows a change of cost units. If λ* is 0 or +inf, so is
    every value. All arguments may be traced, and traced nonsense gives NaN.

    Args:
      calibrated: λ*, as a number, an array or a `Calibration`.
      transition_steps: T, the number of steps that annealing takes.
      start_ratio: r, the first λ over the last. Under an upper limit on λ it may exceed 1.
      transition_begin: The number of steps to wait at r·λ* first.

    Returns:
      A function from the step count to λ.

    Examples:
      >>> schedule = anneal_to_calibrated(8.0, 100, start_ratio=0.25)
      >>> print(*(f"{schedule(step):g}" for step in (0, 50, 100, 1000)))
      2 4 8 8
    """
    end = calibrated.inv_temp if isinstance(calibrated, Calibration) else calibrated
    end = checks.checked_floats("calibrated", end, lambda x: x >= 0, checks.INV_TEMP_RULE)
    end = end.astype(checks.working_dtype(end.dtype))
    rule = "positive and finite"
    ratio = checks.checked_floats("start_ratio", start_ratio, is_positive_and_finite, rule)
    length = _check_steps("transition_steps", transition_steps)
    begin = _check_steps("transition_begin", transition_begin)
    end = jnp.where(jnp.isnan(ratio) | jnp.isnan(length) | jnp.isnan(begin), jnp.nan, end)

    def schedule(count: ArrayLike) -> Array:
        elapsed = jnp.asarray(count, begin.dtype) - begin
        left = jnp.clip(1 - elapsed / jnp.where(length > 0, length, 1), 0, 1)
        return end * jnp.where(elapsed >= length, 1, ratio**left).astype(end.dtype)

    return schedule


def _check_steps(name: str, steps: ArrayLike) -> Array:
    rule = "a number of steps, at least 0"
    return checks.checked_floats(name, steps, lambda x: (x >= 0) & (x < np.inf), rule)


def _path(keys: Sequence[Any]) -> _Path:
    text = jax.tree_util.keystr(tuple(keys), simple=True, separator=".")
    return tuple(text.split(".")) if text else ()


def _only_leaf(box: Any) -> Any:
    return jax.tree.leaves(box)[0]


def _layer_state(node: Any) -> layer.State | None:
    """A layer's state, which NNX and checkpoints hold as a dict; None for anything else."""
    if not isinstance(node, Mapping):
        return node if isinstance(node, layer.State) else None
    if all(field in node for field in layer.State._fields):
        return layer.State._make(_only_leaf(node[field]) for field in layer.State._fields)
    return _layer_state(node.get("stats"))  # Where `jsoftmin.nnx.SoftMin` keeps it.


def _by_layer(calibrated: Any) -> dict[_Path, Any]:
    """Each floor, by the path of the parameters that it is for."""
    leaves = jax.tree.leaves_with_path(
        calibrated, lambda x: isinstance(x, Calibration) or _layer_state(x) is not None
    )
    return {_path(keys): _layer_state(x) or x for keys, x in leaves}


def _check_floor(floor: Any) -> Array:
    if isinstance(floor, Calibration | layer.State):
        if isinstance(floor, Calibration):
            is_ceiling = floor.inv_temp > floor.worst_case
        else:
            is_ceiling = floor.suspects[..., 0] & (floor.version > 1)
        if not checks.is_traced(is_ceiling) and np.any(is_ceiling):
            raise ValueError(
                "calibrated comes from a criterion that limits λ from above, so it is the largest "
                'λ allowed and no floor. Calibrate with "error" or "regret".'
            )
        floor = jnp.where(is_ceiling, jnp.nan, floor.inv_temp)
    rule = "at least 0 (λ, not log λ)"
    floor = lax.stop_gradient(checks.checked_floats("calibrated", floor, lambda x: ~(x < 0), rule))
    if floor.dtype.itemsize < 4:  # It may have been rounded down, as by `optax.inject_hyperparams`.
        floor = jnp.where(floor > 0, jnp.nextafter(floor, jnp.inf), floor)
    return floor


def _floor_of(path: _Path, floors: dict[_Path, Any]) -> Any:
    """The floor given for the parameter itself, or else for the nearest layer that holds it."""
    for depth in reversed(range(len(path) + 1)):
        if path[:depth] in floors:
            return floors[path[:depth]]
    raise ValueError(
        f"calibrated has no floor for {'.'.join(path)}, only for {['.'.join(x) for x in floors]}. "
        f"Add the key {'.'.join(path[:-1] or path)!r}, or pass one number or array for all."
    )


def _as_parameter(floor: Array, dtype: DTypeLike, is_log: bool) -> Array:
    """A value of the parameter that stands for at least `floor`, and hardly more."""
    if is_log:
        exponent = log(floor)
        margin = _ROUNDING * jnp.finfo(floor.dtype).eps * (1 + jnp.abs(exponent))
        floor = jnp.where(floor > 0, exponent + margin, exponent)
    return rounded(floor, dtype, up=True)


def _raise_to(target: Array, parameter: Array, step: Any) -> Array:
    """The larger of `step` and one that takes `parameter` to `target` before any rounding."""
    step, dtype = jnp.asarray(step), checks.working_dtype(parameter.dtype)
    start, target = parameter.astype(dtype), lax.stop_gradient(target.astype(dtype))
    fixed = lax.stop_gradient(start)
    # Testing parameter + step would not do: XLA may round that sum differently in the caller.
    gap = total(Sum(target, jnp.zeros_like(target)), -fixed[None])
    least = jnp.where(gap.residual > 0, jnp.nextafter(gap.value, jnp.inf), gap.value)
    least = jnp.minimum(rounded(least, step.dtype, up=True), jnp.finfo(step.dtype).max)
    return jnp.where(step < least, least + (fixed - start).astype(step.dtype), step)
