"""One module for each subcommand of `dmon`."""
