"""Says why a GPU ran out of memory. docs/memory.md lists the rules in order."""
