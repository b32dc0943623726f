"""A run's settings, from all that states them."""
