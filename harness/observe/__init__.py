"""Logs a training process, and changes nothing in its training. The other parts plug in at `hooks`."""
