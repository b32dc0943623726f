"""Every guess from the script's source or names, for what is needed before it can be observed.

An option overrides each: --script-kind, --shard, --no-shard or --allow-same-batches.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from harness import frames
from harness.parallel import caller
from harness.rank_config import RankConfig

EVALUATION_NAMES = re.compile(r"(^|_)(val|valid|validation|test|eval|dev)(_|$|s?(data)?loader|dl)", re.I)
# In reinforcement learning, ranks rightly start from equal states and then collect data of their own.
REWARD_NAMES = re.compile(r"(\w+_)?(reward|advantage)s?(_\w+)?")
# A length that is given to one of these, or that stands in one, is only shown or tested.
SHOWS = re.compile(r"\w*print\w*|info|debug|log|write|tqdm|format|JoinedStr|Compare")
LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp)
# How many calls below a loop its optimizer step is looked for.
MAX_CALL_DEPTH = 4
# These open the default group themselves, and only if they find it closed.
FRAMEWORKS = ("accelerate", "composer", "deepspeed", "lightning", "pytorch_lightning", "ignite", "mmengine")
FIRST_GPU = "cuda:0"
MPI_MODULES = ("mpi4py.MPI", "horovod")
# The parameter by which a data set fetches its files, and a package's functions that write for their caller.
DOWNLOAD = "download"
SAVERS = re.compile(r"^loguru\.|[._](im)?(save|write|dump|export)\w*$|\.(to|print)_\w+$", re.IGNORECASE)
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

    def opens_a_group(self) -> bool:
        """Whether it may run `if not is_initialized(): init_process_group()`."""
        if kind := self._config.script_kind:
            return kind == "distributed"
        opens = {"init_process_group", "init_device_mesh"} & self.words()
        return bool(opens) or any(name in sys.modules for name in FRAMEWORKS)

    def may_name_first_gpu(self) -> bool:
        return bool(self._config.script_kind) or FIRST_GPU in self.words()

    def learns_from_rewards(self) -> bool:
        return any(map(REWARD_NAMES.fullmatch, self.words()))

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


def loop_trains(has_optimizer: bool, is_in_training_mode: bool, is_doubtful: Callable[[], bool]) -> bool:
    """Whether the batch that is being asked for goes to a loop that steps an optimizer. False in doubt.

    A loop that trains may also take a batch to evaluate, with `next`. That counts unless `is_doubtful`.
    """
    is_drawn = False
    for frame in frames.callers():
        code, line = frame.f_code, frame.f_lineno
        nodes = _nodes_at(code.co_filename, code.co_firstlineno, line)
        loops: list[Any] = [node for node in nodes if isinstance(node, LOOPS)]
        headers = [n for n in loops if isinstance(n, ast.For) and line <= (n.iter.end_lineno or 0)]
        loop = (headers or loops or [None])[-1]
        is_header = bool(headers) or hasattr(loop, "generators")
        passes_on = bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name in ("__iter__", "__next__")
        simple = [node for node in nodes if not hasattr(node, "body")] or nodes[-1:]
        # `list(loader)` and `iter(loader)` do not tell what the batches are for.
        is_drawn = is_drawn or is_header or bool({"next", "__next__"} & _names(simple))
        if loop and (is_drawn or passes_on):
            variables = caller.variables_of(frame)
            # What the loop assigns has no value yet, or that of its last pass.
            stored = (n.id for n in ast.walk(loop) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
            calls = dict(sorted(_calls([loop], variables, set(stored), True, MAX_CALL_DEPTH)))
            if "backward" in calls and "grad" not in _names([loop]):  # One step may follow the whole loop.
                later = [n for n in getattr(nodes[nodes.index(loop) - 1], "body", []) if n.lineno > line]
                calls |= dict.fromkeys(_names(later[:3]) & {"step"} - calls.keys(), False)
            steps = "step" in calls and not calls.keys().isdisjoint({"backward", "grad"})
            if steps or "replay" in calls or ("backward" in calls and not has_optimizer):
                if not is_header:
                    return is_in_training_mode and not is_doubtful()
                return is_in_training_mode or calls.get("step", False)
        if not passes_on and (loop or not is_drawn):
            break
        is_drawn &= not passes_on
    return False


def named_for_evaluation(loader: object) -> bool:
    """Whether the script holds this loader as `val_loader`, `self.dev_dl` or `loaders["test"]`."""
    return any(value is loader and EVALUATION_NAMES.search(name) for name, value in caller.variables(depth=2))


def computes_with_length() -> bool:
    """Whether the script's own line is calling `len()`, and for more than a message."""
    frame = next(frames.callers())
    code = frame.f_code
    nodes = _nodes_at(code.co_filename, code.co_firstlineno, frame.f_lineno)
    if not (nodes and frames.is_script(code.co_filename)):
        return False
    parts = [part for part in ast.iter_child_nodes(nodes[-1]) if not isinstance(part, ast.stmt)]
    for part in parts:
        name = _name(part.func) if isinstance(part, ast.Call) else type(part).__name__
        if name == "len":
            return True
        parts += [] if SHOWS.fullmatch(name) else ast.iter_child_nodes(part)
    return False


def _calls(
    nodes: list[Any], scope: dict[str, Any], unknown: set[str], always: bool, depth: int
) -> Iterator[tuple[str, bool]]:
    """The name of each call that this code can reach, and whether it stands under no undecided `if`."""
    for node in nodes:
        parts, is_sure = list(ast.iter_child_nodes(node)), always
        if isinstance(node, ast.If):
            is_sure = False
            with suppress(Exception):  # `if training:` and `if phase == "train":` are decided already.
                if not _names([node.test]) & unknown:
                    parts, is_sure = [*(node.body if _value(node.test, scope) else node.orelse)], always
        elif isinstance(node, ast.Call):
            yield _name(node.func), always
            with suppress(Exception):
                target = _value(node.func, scope)
                function = inspect.unwrap(getattr(target, "func", target))
                function = getattr(function, "__func__", function)
                if depth and isinstance(function, FunctionType):
                    closure = inspect.getclosurevars(function).nonlocals
                    inner = scope | function.__globals__ | dict(closure)
                    inner["self"] = getattr(target, "__self__", None)
                    code = function.__code__
                    yield from _calls(_body(code), inner, {*code.co_varnames}, always, depth - 1)
        yield from _calls(parts, scope, unknown, is_sure, depth)


def _value(source: ast.expr, scope: dict[str, Any]) -> Any:
    """Of names, attributes and comparisons. It raises for anything else, and never runs a call."""
    if any(isinstance(node, ast.Call | ast.Subscript | ast.NamedExpr) for node in ast.walk(source)):
        raise ValueError
    return eval(compile(ast.Expression(source), "<guess>", "eval"), scope)


@cache
def _body(code: CodeType) -> list[ast.stmt]:
    is_torchs = code.co_filename.startswith(sys.modules["torch"].__path__[0] + "/")
    return [] if is_torchs else ast.parse(textwrap.dedent(inspect.getsource(code))).body


@cache
def _nodes_at(filename: str, first_line: int, line: int) -> list[Any]:
    """In the function at `first_line`, the statements and loops around `line`, outermost first."""
    tree = frames.syntax_tree(filename)
    nodes = (node for node in ast.walk(tree) if isinstance(node, (ast.stmt, *LOOPS)))
    return [tree, *(n for n in nodes if first_line <= n.lineno <= line <= (n.end_lineno or 0))]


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
            words.add(_name(node))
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


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def _names(nodes: list[Any]) -> set[str]:
    return {_name(node) for part in nodes for node in ast.walk(part)} - {""}
