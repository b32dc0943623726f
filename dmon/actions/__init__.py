"""The work of each command, without its arguments and its printing, which are in tui/commands/."""
