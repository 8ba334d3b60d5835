"""Soft minima for JAX, and the temperature that keeps them within a tolerance."""

import importlib as _importlib
import pkgutil as _pkgutil
import sys as _sys

from jsoftmin._calibrate.calibrate import calibrate
from jsoftmin._calibrate.certified_tol import certified_tol
from jsoftmin._calibrate.conclude import Calibration
from jsoftmin._calibrate.coverage import coverage
from jsoftmin._calibrate.diagnosis import Diagnosis, diagnose
from jsoftmin._calibrate.mean import mean_threshold
from jsoftmin._calibrate.risk import calibrate_risk
from jsoftmin._calibrate.scaled import ScaledCalibration, calibrate_scaled
from jsoftmin._quantile.quantile import conformal_quantile
from jsoftmin._quantile.rank import conformal_rank, required_instances
from jsoftmin._quantile.smooth import smooth_quantile
from jsoftmin._softmin.operators import (
    gibbs_weights,
    log_gibbs_weights,
    mellowmax,
    relaxation_error,
    softmin,
)
from jsoftmin._threshold.custom import custom_threshold
from jsoftmin._threshold.threshold import threshold
from jsoftmin.batches import calibrate_batches
from jsoftmin.pairwise import pairwise_softmin

__version__ = "0.2.0"

__all__ = [
    "Calibration",
    "Diagnosis",
    "ScaledCalibration",
    "calibrate",
    "calibrate_batches",
    "calibrate_risk",
    "calibrate_scaled",
    "certified_tol",
    "conformal_quantile",
    "conformal_rank",
    "coverage",
    "custom_threshold",
    "diagnose",
    "gibbs_weights",
    "log_gibbs_weights",
    "mean_threshold",
    "mellowmax",
    "pairwise_softmin",
    "relaxation_error",
    "required_instances",
    "smooth_quantile",
    "softmin",
    "threshold",
]

# Results pickled with version 0.1 name these modules.
for _name in ("_calibration", "_diagnosis", "_scaled"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]


def __getattr__(name: str) -> object:
    """Imports a topic module on first use, so that ``import jsoftmin`` loads no framework."""
    if name.startswith("_") or name not in {x.name for x in _pkgutil.iter_modules(__path__)}:
        raise AttributeError(f"module 'jsoftmin' has no attribute {name!r}")
    return _importlib.import_module(f"jsoftmin.{name}")
