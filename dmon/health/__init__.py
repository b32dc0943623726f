"""Judges a run: its state, its alerts, and the cause of a failure or a hang."""
