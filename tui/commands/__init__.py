"""One module for each subcommand of `dmon`. Its docstring and its `EXAMPLES` are the command's help.

Each has `add_arguments(parser)` and `run(options)`, which returns an exit code, or None for 0.
"""
