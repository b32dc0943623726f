"""Simulated GPUs for the CPU build of torch. README.md says what they model."""
