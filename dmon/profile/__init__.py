"""Where the time of a run's steps goes: by phase, by source line and by rank."""
