"""Keeps runs up to date in the background, for a screen that never waits."""
