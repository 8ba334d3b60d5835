"""Soft minima for JAX, and the temperature that keeps them within a tolerance."""

import importlib as _importlib
import pkgutil as _pkgutil

from jsoftmin._calibration import Calibration, calibrate, coverage
from jsoftmin._conformal import conformal_rank, required_instances
from jsoftmin._custom import custom_threshold
from jsoftmin._diagnosis import Diagnosis, diagnose
from jsoftmin._dual import certified_tol
from jsoftmin._operators import (
    gibbs_weights,
    log_gibbs_weights,
    mellowmax,
    relaxation_error,
    softmin,
)
from jsoftmin._risk import calibrate_risk
from jsoftmin._rules import conformal_quantile
from jsoftmin._scaled import ScaledCalibration, calibrate_scaled
from jsoftmin._smooth import smooth_quantile
from jsoftmin._threshold import threshold
from jsoftmin.batches import calibrate_batches
from jsoftmin.pairwise import pairwise_softmin

__version__ = "0.1.0"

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
    "mellowmax",
    "pairwise_softmin",
    "relaxation_error",
    "required_instances",
    "smooth_quantile",
    "softmin",
    "threshold",
]


def __getattr__(name: str) -> object:
    """Imports a topic module on first use, so that ``import jsoftmin`` loads no framework."""
    if name.startswith("_") or name not in {x.name for x in _pkgutil.iter_modules(__path__)}:
        raise AttributeError(f"module 'jsoftmin' has no attribute {name!r}")
    return _importlib.import_module(f"jsoftmin.{name}")
