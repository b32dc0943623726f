"""Observes the Python processes under a command, with nothing installed in their environment."""
