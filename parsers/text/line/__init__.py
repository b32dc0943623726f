"""Analysis of one line, which needs nothing from the lines before it. `layout.py` is the entry point."""
