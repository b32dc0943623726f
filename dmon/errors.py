"""The one error that the model raises for a person to read."""


class Refusal(Exception):
    """dmon cannot do what was asked. The message says what happened, where, and what to do."""
