"""What a job printed: read a page at a time, or folded over its ranks."""
