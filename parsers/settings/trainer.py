"""What the Trainer of transformers saves: `training_args.bin`, `config.json`, and both in its event files."""

import io
import json
import pickletools
import zipfile
import zlib
from contextlib import suppress
from typing import Any

from parsers.events import Unreadable
from parsers.settings.values import LEFT_OUT, from_call
from parsers.tensorboard.tfrecords import first_texts

# The arguments take about 5 kB, and a few more with DeepSpeed's.
MAX_PICKLE_BYTES = 1 << 20
# The name under which the model's own config stands among the settings.
MODEL_CONFIG = "model_config"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SEQUENCES = ("EMPTY_LIST", "EMPTY_TUPLE", "EMPTY_SET", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError)
_WRONG_CONTENT = (ValueError, LookupError, TypeError, AttributeError, StopIteration)


def training_arguments(data: bytes) -> dict[str, Any]:
    """The file is a zipped pickle. Unpickling would run code, so only its opcodes are read."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(name) as file:
                fields = dict(_plain_values(file.read(MAX_PICKLE_BYTES)).items())
    except (*_DAMAGE, *_WRONG_CONTENT):
        raise Unreadable("does not hold a Trainer's arguments") from None
    # One describes the process that saved the file, and the other repeats `bf16` and `fp16`.
    return {
        name: each for name, each in fields.items() if name not in ("distributed_state", "mixed_precision")
    }


def model_config(data: bytes) -> dict[str, Any]:
    try:
        return {MODEL_CONFIG: json.loads(data)}
    except (ValueError, RecursionError):
        raise Unreadable("is not valid JSON") from None


def event_file_settings(head: bytes) -> dict[str, Any]:
    """The Trainer begins its event file with two texts in JSON. Another script's `args` may be any text."""
    texts = first_texts(head)
    found: dict[str, Any] = {}
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        found |= json.loads(texts["args/text_summary"]) | {}
        found[MODEL_CONFIG] = json.loads(texts["model_config/text_summary"])
    return found


def _plain_values(pickled: bytes) -> Any:
    """Follows the pickle's stack, with each class as its name and each object as its attributes."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        name, taken = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        else:
            has_mark = pickletools.markobject in taken
            start = marks.pop() - taken.index(pickletools.markobject) if has_mark else len(stack) - len(taken)
            operands, stack[start:] = stack[start:], []
            if name == "STOP":
                return operands[0]
            stack += [_result(name, argument, operands)] * len(opcode.stack_after)
    raise ValueError


def _result(opcode: str, argument: Any, operands: list[Any]) -> Any:
    first, *rest = operands or [None]
    if opcode in _SEQUENCES:
        return operands
    if opcode in ("EMPTY_DICT", "NEWOBJ"):
        return {}
    if opcode == "REDUCE":
        return from_call(first, rest[0]) if rest[0] and isinstance(first, str) else {}
    if opcode == "STACK_GLOBAL":
        return ".".join(operands)
    if opcode.startswith("SETITEM") and isinstance(first, dict):
        first.update(
            pair for pair in zip(rest[::2], rest[1::2], strict=True) if isinstance(pair[0], str | int)
        )
    elif opcode.startswith(("APPEND", "ADDITEMS")) and isinstance(first, list):
        first += rest
    elif opcode == "BUILD" and isinstance(first, dict) and isinstance(rest[0], dict):
        first.update(rest[0])
    elif operands:
        return first if opcode == "BUILD" else LEFT_OUT
    else:
        return argument.replace(" ", ".") if opcode == "GLOBAL" else _CONSTANTS.get(opcode, argument)
    return first
