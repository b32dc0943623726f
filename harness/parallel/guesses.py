"""Every guess from the script's source or variables, for what is needed before it can be observed."""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

from harness import frames
from harness.rank_config import RankConfig

TRAINING_WORDS = re.compile(r"backward|step|train|fit|optim|learn|^grad$|^replay$", re.IGNORECASE)
EVALUATION_NAMES = re.compile(r"(^|_)(val|valid|validation|test|eval|dev)(_|$|loader|dl)", re.IGNORECASE)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
# These open the default group themselves, and only if they find it closed.
FRAMEWORKS = ("accelerate", "composer", "deepspeed", "lightning", "pytorch_lightning", "ignite", "mmengine")
FIRST_GPU = "cuda:0"
# Names that a script uses if it, or a framework for it, picks a GPU by rank. Strings and imports count too.
RANK_NAMES = re.compile(
    r"(\w+_)?RANK(ID)?|SLURM_(LOCALID|PROCID)|(--)?local[-_]rank|distributed|DistributedDataParallel"
    f"|mpi4py|horovod|{'|'.join(FRAMEWORKS)}"
)


class Source:
    """The user's source: the script, what it imports from its folder, and the user's other loaded modules."""

    def __init__(self, config: RankConfig, command: list[str]) -> None:
        self._config, self._loaded_before = config, set(sys.modules)
        # Absolute, because the script may change its working directory.
        script = Path(command[0]).absolute()
        self._root = Path.cwd() if config.is_module else script.resolve().parent
        self._files = _files_of(self._root, f"{command[0]}.__main__") if config.is_module else [script]
        self._words: set[str] = set()
        self._modules = 0

    def knows_ranks(self) -> bool:
        kind = self._config.script_kind
        return kind != "single" if kind else any(map(RANK_NAMES.fullmatch, self.words()))

    def is_for_one_gpu(self) -> bool:
        """Whether it trains or names a GPU itself. A Trainer from a package may pick its GPU by rank."""
        words = self.words()
        is_own_loop = "backward" in words or any(word.startswith("cuda") for word in words)
        is_own_loop &= not any(word.endswith("Trainer") and word.isidentifier() for word in words)
        return (is_own_loop or bool(self._config.script_kind)) and not self.knows_ranks()

    def words(self) -> set[str]:
        """Its names and strings, with FIRST_GPU for any way of writing that."""
        if self._modules != len(sys.modules):
            self._modules, files = len(sys.modules), list(self._files)
            for name in sys.modules.keys() - self._loaded_before:
                file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
                if isinstance(file, str) and file.endswith(".py") and frames.is_script(file):
                    files.append(Path(file).absolute())
            for file in files:
                own, imports = _words_and_imports(file)
                self._words |= own
                for level, name in imports:
                    folder = file.parents[level - 1] if 0 < level <= len(file.parents) else self._root
                    files += [found for found in _files_of(folder, name) if found not in files]
        return self._words


def script_callers() -> Iterator[FrameType]:
    return (frame for frame in frames.callers() if frames.is_script(frame.f_code.co_filename))


def script_function() -> object:
    return next((frame.f_code for frame in script_callers()), None)


def script_line() -> str:
    """`train.py:12`, for a message."""
    frame = next(script_callers(), None) or next(frames.callers())
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def loop_trains() -> bool | None:
    """Whether the loop that is starting over a loader trains. None where its text does not tell."""
    frame = next(script_callers(), None)
    loop = frame and _loop_at(frame.f_code.co_filename, frame.f_lineno)
    if frame is None or loop is None or _called_from_trainer(frame):
        return None
    body = loop.body if isinstance(loop, ast.For) else [loop]
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for part in body for node in ast.walk(part)):
        return None
    names = _names(body)
    always = _names([part for part in body if not any(isinstance(n, ast.If) for n in ast.walk(part))])
    # A backward pass alone also serves attacks and saliency maps.
    if "backward" in always and names & {"step", "no_grad", "add_", "sub_"}:
        return True
    called = _names([node.func for part in body for node in ast.walk(part) if isinstance(node, ast.Call)])
    scope = frame.f_globals | dict(frame.f_locals)
    for name in list(called):
        if isinstance(function := scope.get(name), FunctionType):
            called.update(getattr(inspect.unwrap(function), "__code__", function.__code__).co_names)
    return None if any(TRAINING_WORDS.search(name) for name in called) else False


def named_for_evaluation(loader: object) -> bool:
    """Whether the script holds this loader under a name such as `val_loader`, or a key such as "test"."""
    for frame in script_callers():
        for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
            entries = list(value.items())[:16] if type(value) is dict else [(name, value)]
            if any(entry is loader and EVALUATION_NAMES.search(str(key)) for key, entry in entries):
                return True
    return False


@cache
def opens_a_group() -> bool:
    """Whether the script may run `if not is_initialized(): init_process_group()`."""
    if any(name in sys.modules for name in FRAMEWORKS):
        return True
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return any(
        "init_process_group" in line or "init_device_mesh" in line
        for file in files
        if isinstance(file, str) and file.endswith(".py") and frames.is_script(file)
        for line in linecache.getlines(file)
    )


def script_variables() -> list[Any]:
    """Each object that a variable of the script's calling frames holds, once."""
    scopes = (scope for frame in script_callers() for scope in (frame.f_locals, frame.f_globals))
    return list({id(value): value for scope in scopes for value in list(scope.values())}.values())


def _files_of(folder: Path, module: str) -> list[Path]:
    """Those under `folder` that importing this module runs."""
    parts = module.split(".")
    paths = [folder.joinpath(*parts[:end]) for end in range(1, len(parts) + 1)]
    return [file for path in paths for file in (Path(f"{path}.py"), path / "__init__.py") if file.is_file()]


@cache
def _words_and_imports(file: Path) -> tuple[set[str], list[tuple[int, str]]]:
    """A file's names and strings, without its comments, and each import's leading dots and module."""
    words: set[str] = set()
    imports: list[tuple[int, str]] = []
    for node in ast.walk(frames.syntax_tree(str(file))):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
        elif isinstance(node, ast.Name | ast.Attribute):
            words.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
        elif isinstance(node, ast.Call) and _names_first_gpu(node):
            words.add(FIRST_GPU)
    return words.union(*(name.split(".") for _, name in imports)), imports


def _names_first_gpu(call: ast.Call) -> bool:
    """As `x.cuda(0)`, `torch.device("cuda", 0)` and `torch.ones(1, device=0)` do."""
    given = [keyword.value for keyword in call.keywords if keyword.arg == "device"]
    if getattr(call.func, "attr", None) in ("cuda", "to", "device"):
        given += call.args
    return any(isinstance(value, ast.Constant) and value.value == 0 for value in given)


def _called_from_trainer(frame: FrameType) -> bool:
    """`for epoch in trainer.run(loader)` is no loop over batches, though the loader starts on its line."""
    for inner in frames.callers():
        if inner is frame:
            break
        if inner.f_code.co_name not in ("__iter__", "__next__", "track"):
            return True
    return False


@cache
def _loop_at(filename: str, line: int) -> Any:
    for node in ast.walk(frames.syntax_tree(filename)):
        if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
            return node
        if isinstance(node, COMPREHENSIONS) and node.lineno <= line <= (node.end_lineno or 0):
            return node
    return None


def _names(nodes: list[Any]) -> set[str]:
    found = (node for part in nodes for node in ast.walk(part) if isinstance(node, ast.Name | ast.Attribute))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in found}
