"""The soft-min, thresholds and calibration over a cost matrix that is never stored.

The matrix is ``cost_fn(x[i], y[j])``. Each row is an instance, and each ``y[j]`` a candidate.
"""

from jsoftmin.pairwise._functions import calibrate, coverage, pairwise_softmin, threshold

__all__ = ["calibrate", "coverage", "pairwise_softmin", "threshold"]
