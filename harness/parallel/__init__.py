"""Makes a one-process script data-parallel. docs/scripts.md says what a script can expect."""
