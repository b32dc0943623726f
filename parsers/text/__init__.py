"""Text logs: `line/` analyses one line, `series/` follows the lines, and `reader.py` joins the two."""
