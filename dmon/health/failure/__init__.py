"""Finds the root cause of a failed job, and the rank at fault, from the errors that its processes printed."""
