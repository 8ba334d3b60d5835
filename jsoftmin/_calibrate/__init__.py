"""A calibration is a quantile of thresholds: a source yields scores, and `conclude` ranks them."""
