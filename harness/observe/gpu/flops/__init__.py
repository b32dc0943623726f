"""Counts the FLOPs of a token model's matrix products, once, for dmon's estimate of the MFU."""
