"""Writes a rank's or a launcher's records to disk. Uses only the standard library."""
