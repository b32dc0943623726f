"""Lines of a text log that bear on why a job died."""
