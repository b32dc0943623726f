"""Logs where the time of the steps goes: by phase, which is timed, and by source line, which is sampled."""
