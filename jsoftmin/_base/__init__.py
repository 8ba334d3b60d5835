"""Argument checks and arithmetic that every other folder uses."""
