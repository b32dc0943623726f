"""Gives each rank batches of its own."""
