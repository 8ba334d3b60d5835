"""What a layer remembers, and the temperature that follows from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.rounding import rounded
from jsoftmin._base import checks
from jsoftmin.layer._settings import Settings

VERSION = 1
UNCALIBRATED, RUNNING, CERTIFIED = range(3)


class State(NamedTuple):
    """A layer's state. Checkpoints rely on these names, their order and their types.

    The floats are float32 whatever the costs, and always finite.

    Attributes:
      version: The format of this state, an int32.
      status: 0 if never calibrated, 1 if running, 2 if certified; an int32.
      inv_temp: The calibrated λ, or 0 before any batch. For a learned λ, this is its floor.
      typical_spread: The median spread, from which the guards of `tolerance` are measured.
      step: The number of batches seen, a uint32, which seeds the subsample of a large batch.
      spreads: Those of the latest instances, newest first; 0 in an unused slot.
      thresholds: Their thresholds.
      suspects: Whether their spread may be nothing but sentinels.
    """

    version: Array
    status: Array
    inv_temp: Array
    typical_spread: Array
    step: Array
    spreads: Array
    thresholds: Array
    suspects: Array


jax.export.register_namedtuple_serialization(State, serialized_name="jsoftmin.layer.State")


def init(settings: Settings) -> State:
    """The state of a layer that has seen no costs."""
    return State(
        version=jnp.full((), VERSION, jnp.int32),
        status=jnp.full((), UNCALIBRATED, jnp.int32),
        inv_temp=jnp.zeros((), jnp.float32),
        typical_spread=jnp.zeros((), jnp.float32),
        step=jnp.zeros((), jnp.uint32),
        spreads=jnp.zeros(settings.window, jnp.float32),
        thresholds=jnp.zeros(settings.window, jnp.float32),
        suspects=jnp.zeros(settings.window, bool),
    )


def init_log_inv_temp(settings: Settings) -> Array | None:
    """The first value of the parameter of a learned temperature; None for any other."""
    if settings.temperature != "learned":
        return None
    return jnp.log(jnp.asarray(settings.inv_temp, jnp.float32))


def kind(settings: Settings, state: State) -> Any:
    """Which temperature the layer holds; for an ensemble, a list. The state must be concrete.

    Returns:
      ``"uncalibrated"``, ``"running"``, ``"certified"``, ``"fixed"``, ``"per-instance"`` or
      ``"learned"``. Only ``"certified"`` and ``"per-instance"`` carry a guarantee.
    """
    if checks.is_traced(state.status):
        raise TypeError("kind is a string, so it needs a concrete state. Read it outside jit.")
    names = {
        "calibrated": ["uncalibrated", "running", "certified"],
        "fixed": ["fixed"] * 3,
        "per-instance": ["uncalibrated", "per-instance", "per-instance"],
        "learned": ["learned", "learned", "certified"],
    }
    return np.array(names[settings.temperature])[np.asarray(state.status)].tolist()


def inv_temp(settings: Settings, state: State, log_inv_temp: ArrayLike | None = None) -> Array:
    """The layer's λ; NaN before any batch. For per-instance temperatures, their running quantile.

    A learned λ that is certified is the larger of the parameter's and the calibrated one.
    """
    check_parameter(settings, log_inv_temp)
    if settings.temperature == "fixed":
        return jnp.asarray(settings.inv_temp, float)
    calibrated = lax.stop_gradient(state.inv_temp)
    if log_inv_temp is None:
        return jnp.where(calibrated > 0, calibrated, jnp.nan)
    learned = jnp.exp(log_inv_temp)
    return jnp.where((state.status == CERTIFIED) & (learned < calibrated), calibrated, learned)


def is_usable(settings: Settings, state: State) -> Any:
    """Whether the layer may run without calibrating first."""
    is_own = settings.temperature in ("fixed", "learned")
    return (state.version == VERSION) & (is_own | (state.status != UNCALIBRATED))


def check_parameter(settings: Settings, log_inv_temp: ArrayLike | None) -> None:
    """Refuses a parameter that is missing or not wanted."""
    if (settings.temperature == "learned") != (log_inv_temp is not None):
        raise ValueError(
            "log_inv_temp goes with temperature='learned', and with no other. Got "
            f"log_inv_temp={log_inv_temp} and temperature={settings.temperature!r}."
        )


def check_state(settings: Settings, state: State, frozen: bool = False) -> None:
    """Refuses a state of the wrong form and, if it is to stay `frozen`, one never calibrated."""
    if not isinstance(state, State):
        raise TypeError(
            f"state must be a jsoftmin.layer.State, got {type(state).__name__}. Start from "
            "`init(settings)`, or rebuild a restored dict with `State(**restored)`."
        )
    if state.spreads.shape != (settings.window,):
        raise ValueError(
            f"state holds a window of shape {state.spreads.shape}, but the settings have "
            f"window={settings.window}. Use the settings that made it, or vmap over an ensemble."
        )
    if state.inv_temp.dtype.itemsize < 4:
        raise TypeError(
            f"state was cast to {state.inv_temp.dtype}, which rounds λ and voids its guarantee. "
            "Cast only the model's parameters, and leave the layer's state in float32."
        )
    if not checks.is_traced(state.version) and np.asarray(state.version) != VERSION:
        raise ValueError(
            f"state has format version {state.version}, but this jsoftmin reads version {VERSION}. "
            "Restore the whole state, with the jsoftmin that saved it."
        )
    needs_one = frozen and settings.temperature not in ("fixed", "learned")
    if needs_one and not checks.is_traced(state.status) and not np.asarray(state.status):
        raise ValueError(
            "This layer is in eval mode but was never calibrated. Call `calibrate` on held-out "
            "costs, or train it on costs that have some spread. If it comes from a checkpoint, "
            "restore its state too: the temperature is not among the parameters."
        )


def stored(x: Array) -> Array:
    """`x` in the state's type, rounded up, which is the safe side for λ."""
    return rounded(jnp.minimum(x, float(jnp.finfo(jnp.float32).max)), jnp.float32, up=True)
