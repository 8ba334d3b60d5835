"""What a layer remembers, and the temperature that follows from it."""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.elementary import exp, log
from jsoftmin._backend.rounding import rounded
from jsoftmin._base import checks
from jsoftmin._base.export import exportable
from jsoftmin._quantile.rank import as_meant
from jsoftmin.layer._settings import Settings

VERSION = 2
UNCALIBRATED, RUNNING, CALIBRATED = range(3)
UNUSED = -1.0

_SCHEDULE_ROUNDING = 1e-6  # A schedule's last digit depends on how it was compiled.


@exportable
class State(NamedTuple):
    """A layer's state. Checkpoints rely on these names, their order, shapes and types.

    All are those of format 1, so that a new layer is a target to restore either format into. The
    floats are float32 whatever the costs.

    Attributes:
      version: The format, an int32. Training or calibrating turns format 1 into format 2.
      status: An int32: 0 with no λ, 1 if running, and more after `calibrate`. It is then a checksum
        of the settings that were certified, or 2 if none were or, in format 1, none were recorded.
      inv_temp: λ, or 0 before any batch. For a learned λ, this is its floor.
      typical_spread: The mean excess of the costs that are not penalties, from the last batch.
      step: The number of batches seen, a uint32.
      spreads: The certified `tol` in the first slot and `rtol` in the last; otherwise −1.
      thresholds: Those of the latest instances, newest first; −1 in an unused slot.
      suspects: Whether the criterion limits λ from above, in every slot.
    """

    version: Array
    status: Array
    inv_temp: Array
    typical_spread: Array
    step: Array
    spreads: Array
    thresholds: Array
    suspects: Array


def init(settings: Settings) -> State:
    """The state of a layer that has seen no costs."""
    return State(
        version=jnp.full((), VERSION, jnp.int32),
        status=jnp.full((), UNCALIBRATED, jnp.int32),
        inv_temp=jnp.zeros((), jnp.float32),
        typical_spread=jnp.zeros((), jnp.float32),
        step=jnp.zeros((), jnp.uint32),
        spreads=jnp.full(settings.window, UNUSED, jnp.float32),
        thresholds=jnp.full(settings.window, UNUSED, jnp.float32),
        suspects=jnp.full(settings.window, settings.limited.limits_above),
    )


def init_log_inv_temp(settings: Settings) -> Array | None:
    """The first value of the parameter of a learned temperature; None for any other."""
    if settings.temperature != "learned":
        return None
    return log(jnp.asarray(settings.inv_temp, jnp.float32))


def kind(settings: Settings, state: State) -> Any:
    """Which temperature the layer holds; for an ensemble, a list. The state must be concrete.

    Returns:
      ``"uncalibrated"``, ``"running"``, ``"certified"``, ``"unverified"``, ``"fixed"``,
      ``"per-instance"`` or ``"learned"``. Only ``"certified"`` and ``"per-instance"`` carry a
      guarantee. ``"unverified"`` was calibrated under other settings or unknown ones, or for a
      tolerance that is out of reach.
    """
    if checks.is_traced(state.status):
        raise TypeError("kind is a string, so it needs a concrete state. Read it outside jit.")
    names = {
        "calibrated": ["uncalibrated", "running", "unverified", "certified"],
        "fixed": ["fixed"] * 4,
        "per-instance": ["uncalibrated"] + ["per-instance"] * 3,
        "learned": ["learned", "learned", "unverified", "certified"],
    }
    stage = np.minimum(state.status, CALIBRATED) + np.asarray(is_certified(settings, state))
    return np.array(names[settings.temperature])[stage].tolist()


def inv_temp(settings: Settings, state: State, log_inv_temp: ArrayLike | None = None) -> Array:
    """The layer's λ; NaN before any batch. For per-instance temperatures, their running quantile.

    After `calibrate`, a learned λ is the safer of the parameter's and the calibrated one.
    """
    check_parameter(settings, log_inv_temp)
    if settings.temperature == "fixed":
        return jnp.asarray(settings.inv_temp, float)
    found = lax.stop_gradient(state.inv_temp)
    if log_inv_temp is None:
        return jnp.where(state.status == UNCALIBRATED, jnp.nan, found)
    learned = exp(log_inv_temp)
    is_unsafe = learned > found if settings.limited.limits_above else learned < found
    return jnp.where((state.status >= CALIBRATED) & is_unsafe, found, learned)


def reopened(settings: Settings, state: State) -> State:
    """The state in the present format, and with no certificate."""
    is_old = state.version == 1  # Format 1 marked an unused slot by a spread of 0.
    return state._replace(
        version=jnp.where(is_old, VERSION, state.version),
        status=jnp.minimum(state.status, RUNNING),
        spreads=jnp.full_like(state.spreads, UNUSED),
        thresholds=jnp.where(is_old & (state.spreads == 0), UNUSED, state.thresholds),
        suspects=jnp.full_like(state.suspects, settings.limited.limits_above),
    )


def certified(settings: Settings, state: State, inv_temp: Array, reported_tol: Array) -> State:
    """The state with this λ and its certificate; unusable if that is NaN, but with its old λ."""
    state, failed = reopened(settings, state), jnp.isnan(inv_temp)
    # An upper limit comes out as 0 when no λ is known to meet it.
    is_out_of_reach = (inv_temp == 0) & settings.limited.limits_above
    status = jnp.where(is_out_of_reach, CALIBRATED, np.int32(_checksum(settings)))
    record = state.spreads.at[0].set(reported_tol)
    for slot, value in _given_tolerances(settings, state).items():
        record = record.at[slot].set(value)
    return state._replace(
        status=jnp.where(failed, UNCALIBRATED, status),
        inv_temp=jnp.where(failed, state.inv_temp, inv_temp),
        spreads=jnp.where(failed, UNUSED, record),
    )


@jax.jit
def is_certified(settings: Settings, state: State) -> Array:
    """Whether the state was calibrated under these settings."""
    matches = state.status == _checksum(settings)
    for slot, value in _given_tolerances(settings, state).items():
        matches &= jnp.isclose(state.spreads[..., slot], value, _SCHEDULE_ROUNDING, atol=0)
    return matches


def _given_tolerances(settings: Settings, state: State) -> dict[int, Array]:
    goal = settings.goal(state.step)
    slots = {} if settings.anneals else {0: goal.tol, -1: goal.rtol}
    return {slot: x.astype(jnp.float32) for slot, x in slots.items() if x is not None}


def _checksum(settings: Settings) -> int:
    """Of the static settings that bear on the guarantee. Stored states rely on this very text."""
    alpha = float(as_meant(settings.alpha))
    text = (
        f"{settings.criterion} {settings.normalize} {alpha} {settings.axis} "
        f"{settings.maximize} {settings.anneals} {settings.tol is None} {settings.rtol is None}"
    )
    return zlib.crc32(text.encode()) % 2**30 + 2**30


def stored(settings: Settings, inv_temp: Array) -> Array:
    """λ in the state's type, rounded to its safe side."""
    if settings.limited.limits_above:
        return rounded(inv_temp, jnp.float32, up=False)
    least = float(jnp.finfo(jnp.float32).tiny)  # Anything smaller would count as 0.
    inv_temp = jnp.where(inv_temp > 0, jnp.maximum(inv_temp, least), inv_temp)
    return rounded(inv_temp, jnp.float32, up=True)


def is_readable(state: State) -> Any:
    """Whether this library knows the state's format."""
    return (state.version >= 1) & (state.version <= VERSION)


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
    if state.thresholds.shape != (settings.window,):
        raise ValueError(
            f"state holds a window of shape {state.thresholds.shape}, but the settings have "
            f"window={settings.window}. Use the settings that made it, or vmap over an ensemble."
        )
    if state.inv_temp.dtype.itemsize < 4:
        raise TypeError(
            f"state was cast to {state.inv_temp.dtype}, which rounds λ and voids its guarantee. "
            "Cast only the model's parameters, and leave the layer's state in float32."
        )
    if not checks.is_traced(state.version) and not 1 <= np.asarray(state.version) <= VERSION:
        raise ValueError(
            f"state has format version {state.version}, but this jsoftmin reads 1 to {VERSION}. "
            "Restore the whole state, with the jsoftmin that saved it."
        )
    needs_one = frozen and settings.temperature not in ("fixed", "learned")
    if needs_one and not checks.is_traced(state.status) and not np.asarray(state.status):
        raise ValueError(
            "This layer is in eval mode but was never calibrated. Call `calibrate` on held-out "
            "costs, or train it on costs that have some spread. If it comes from a checkpoint, "
            "restore its state too: the temperature is not among the parameters."
        )
