"""The one cause of a death, and the rank that is to blame for it."""
