"""The process that runs the script. It is the only place that puts the parts together."""
