"""The harness's own log format: one JSON record a line. docs/log-format.md defines it."""
