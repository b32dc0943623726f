"""Simulated GPUs for the CPU build of torch."""
