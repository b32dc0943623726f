"""Turns the bytes of a training log into typed events. It opens no file and reads no clock."""

from pkgutil import extend_path

# Keeps a user's own folder of this name importable.
__path__ = extend_path(__path__, __name__)
