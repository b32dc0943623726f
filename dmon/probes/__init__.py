"""Readings of this host and its GPUs. Needs no package: an absent library means no reading."""
