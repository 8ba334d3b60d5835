"""A soft-min layer that finds its own temperature, as pure functions of a pytree state.

`configure` gives the settings and `init` the state. `apply` is the layer, and `calibrate` the final
call that gives its temperature the guarantee. `jsoftmin.nnx` and `jsoftmin.equinox` wrap these.

Examples:
  >>> import jax
  >>> from jsoftmin import layer
  >>> batch, held_out = jax.random.uniform(jax.random.key(0), (2, 500, 8))
  >>> settings = layer.configure()
  >>> values, state = layer.apply(settings, layer.init(settings), batch, training=True)
  >>> layer.kind(settings, state)
  'running'
  >>> calibration, state = layer.calibrate(settings, state, held_out)
  >>> layer.kind(settings, state)
  'certified'
"""

from jsoftmin.layer._apply import apply
from jsoftmin.layer._certify import calibrate, coverage, tolerance
from jsoftmin.layer._settings import DEFAULT_RTOL, Settings, configure
from jsoftmin.layer._state import State, init, init_log_inv_temp, inv_temp, kind

__all__ = [
    "DEFAULT_RTOL",
    "Settings",
    "State",
    "apply",
    "calibrate",
    "configure",
    "coverage",
    "init",
    "init_log_inv_temp",
    "inv_temp",
    "kind",
    "tolerance",
]
