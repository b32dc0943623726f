"""Readings of this host and its GPUs. Needs no other package: without a library, its readings are None."""
