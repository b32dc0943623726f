"""Styles, in Rich's syntax. They use only the terminal's 16 colours, so they suit dark and light themes."""

DIM = "dim"
KEY = "bold cyan"
CURSOR = "reverse"
# Bars of rising height. The tallest leaves a gap below the next line.
LEVELS = "▁▂▃▄▅▆▇"
STATE_STYLES = {
    "running": "green",
    "finished": "blue",
    "starting": "cyan",
    "queued": "cyan",
    "slow": "bold yellow",
    "silent": "yellow",
    "stopped": "yellow",
    "waiting": "yellow",
    "hung": "bold red",
    "failed": "bold red",
}
# Symbols go with the colours, so that nothing is shown by colour alone.
SEVERITY_SYMBOLS = {
    "success": ("✓", "green"),
    "information": ("·", ""),
    "warning": ("▲", "bold yellow"),
    "error": ("✗", "bold red"),
}
# Where events fall on one cell, the later kind in this list covers the earlier.
EVENT_SYMBOLS = {
    "note": ("i", "bold cyan"),
    "checkpoint": ("◆", "blue"),
    "planned": ("‖", "blue"),
    "restart": ("↻", "bold magenta"),
    "alert": SEVERITY_SYMBOLS["warning"],
    "failure": SEVERITY_SYMBOLS["error"],
}
