"""The soft-min, Gibbs means, thresholds and calibration over a cost matrix that is never stored.

The matrix is ``cost_fn(x[i], y[j])``. Each row is an instance, and each ``y[j]`` a candidate.
"""

from jsoftmin.pairwise._functions import (
    calibrate,
    coverage,
    gibbs_mean,
    pairwise_softmin,
    threshold,
)

__all__ = ["calibrate", "coverage", "gibbs_mean", "pairwise_softmin", "threshold"]
