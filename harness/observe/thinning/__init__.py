"""`--log-every`: fewer records of every kind, without losing those that show what went wrong."""
