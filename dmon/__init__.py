"""The model of a run: finds and follows logs, keeps their readings and judges the job's health."""

from pkgutil import extend_path

# Keeps a user's own folder of this name importable.
__path__ = extend_path(__path__, __name__)
