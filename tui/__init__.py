"""All that a user sees: the `dmon` command, its printed reports and the Textual app."""

from pkgutil import extend_path

# Keeps a user's own folder of this name importable.
__path__ = extend_path(__path__, __name__)
