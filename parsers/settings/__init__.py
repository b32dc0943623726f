"""Reads a run's settings, as nested plain values. Nothing that a file names is imported or run."""
