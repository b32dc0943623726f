"""Starts dmon's observer when this process imports torch. `dmon run` puts this folder on PYTHONPATH.

Every Python process under the command runs this file, whatever its version. So it imports only what Python
has loaded already, and its syntax is that of Python 2.7, with the types in comments.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(HERE)))
# As in harness/follow_settings.py and harness/rank_config.py.
SETTINGS_VARIABLE, PID_VARIABLE = "PYTHON_DMON_RUN", "DMON_COMMAND_PID"
CONFIG_VARIABLE = "DMON_HARNESS_RANK"


class Finder(object):
    """Finds `harness` and what it needs of `dmon`, and has torch's import start the observer."""

    is_searching = False

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name not in ("torch", "harness", "dmon") or self.is_searching:
            return None
        from importlib.machinery import PathFinder
        from importlib.util import find_spec

        self.is_searching = True
        try:
            spec = None if name in sys.modules else find_spec(name)
        finally:
            self.is_searching = False
        if name == "torch":
            return spec and observed(spec)
        is_wanted = name == "harness" or "harness" in sys.modules
        return PathFinder.find_spec(name, [PACKAGES]) if is_wanted and not is_users(spec) else spec


def is_users(spec):
    # type: (Any) -> bool
    """Whether this is the user's own module, and not an installed dmon's. A bare folder joins the package."""
    if spec is None or not spec.has_location:
        return False
    return not os.path.isdir(os.path.join(os.path.dirname(spec.origin), os.pardir, "dmon", "probes"))


def observed(spec):
    # type: (Any) -> Any
    loader = spec.loader

    def exec_module(module):
        # type: (Any) -> None
        del loader.exec_module
        attempt("before_torch")
        loader.exec_module(module)
        attempt("after_torch")

    if hasattr(loader, "exec_module"):
        loader.exec_module = exec_module
    return spec


def attempt(function):
    # type: (str) -> None
    """Calls a function of the observer's. If that fails, the job runs on and one line says why."""
    if SETTINGS_VARIABLE not in os.environ:
        return
    try:
        if sys.version_info < (3, 10):
            raise ImportError("it needs Python 3.10 or newer, and this is %d.%d" % sys.version_info[:2])
        from importlib.util import find_spec

        for name in ("harness", "dmon"):
            if is_users(find_spec(name)):
                raise ImportError("the job has a module of its own that is called " + name)
        from harness.follow import process

        getattr(process, function)()
    except Exception as error:
        say_once("the observer cannot load in %s, so nothing is logged: %s" % (sys.executable, error))


def say_once(message):
    # type: (str) -> None
    """As `Settings.say`, which may be what cannot be imported."""
    import json

    settings = json.loads(os.environ[SETTINGS_VARIABLE])
    try:
        if not settings["is_quiet"]:
            os.close(os.open(settings["scratch"] + ".said", os.O_CREAT | os.O_EXCL, 0o600))
            os.write(2, ("dmon: " + " ".join(message.split()) + "\n").encode("utf-8", "backslashreplace"))
    except OSError:
        pass


def at_exit():
    # type: () -> None
    """It is registered before the script's handlers, and so runs after them."""
    try:
        if "harness.follow.process" in sys.modules:
            sys.modules["harness.follow.process"].at_exit()
        if os.environ.get(PID_VARIABLE) == str(os.getpid()) and SETTINGS_VARIABLE in os.environ:
            from importlib.util import find_spec

            if not is_users(find_spec("harness")):
                from harness.follow import ending
                from harness.follow_settings import Settings

                ending.in_command(Settings.read())
    except Exception:
        pass


def run_next_sitecustomize():
    # type: () -> None
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
try:
    run_next_sitecustomize()
finally:
    # A rank that the harness has started is observed already. Python 2 has another kind of finder.
    if CONFIG_VARIABLE not in os.environ and sys.version_info[0] > 2:
        sys.meta_path.insert(0, Finder())
        atexit.register(at_exit)
        if "torch" in sys.modules:
            attempt("after_torch")
