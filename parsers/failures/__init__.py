"""Finds the errors, tracebacks and exit reports in a text log. `dmon` works out the cause from them."""
