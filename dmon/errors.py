"""The error that dmon prints as a message, without a traceback."""


class InputError(Exception):
    """dmon cannot do what was asked. The message says what happened, where, and what to do."""
