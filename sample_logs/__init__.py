"""Runs recorded from the example, for `dmon demo` and the tests."""

from pathlib import Path
from pkgutil import extend_path

# Keeps a user's own folder of this name importable.
__path__ = extend_path(__path__, __name__)

FOLDER = Path(__file__).parent
SCENARIOS = {
    "healthy": "a small GPT learns, and finishes",
    "straggler": "one rank's data loader turns slow, and recovers",
    "hang": "one rank gets stuck, and the others wait for it",
    "crash": "one rank raises an exception, and takes the others with it",
    "restart": "one rank is killed, and the job resumes from its checkpoint",
}
