"""Reads one file of a run, and stores its readings and records."""
