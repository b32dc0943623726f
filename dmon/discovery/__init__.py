"""Finds the runs under some paths, and the files of each."""
