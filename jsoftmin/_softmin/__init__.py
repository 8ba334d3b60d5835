"""The soft-min of each instance: its value, weights, statistics and derivatives."""
