"""A run: the readings of its files put together, and how it stood at any moment."""
