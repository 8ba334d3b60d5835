"""Exact calibration on more instances than fit in memory.

Each instance leaves one threshold behind, so partial results merge, and finish at any level.
"""

from jsoftmin.batches._blocks import Batch
from jsoftmin.batches._calibrate import calibrate_batches
from jsoftmin.batches._partial import PartialCalibration

__all__ = ["Batch", "PartialCalibration", "calibrate_batches"]
