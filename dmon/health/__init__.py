"""Judges a run: its state, its alerts and the cause of its death."""
