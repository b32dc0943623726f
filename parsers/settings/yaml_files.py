"""Lightning's `hparams.yaml`, and Hydra's `config.yaml` and `overrides.yaml`."""

from typing import Any

import yaml

from parsers.events import Unreadable
from parsers.settings.values import LEFT_OUT, from_call, scalar

_YAML_TAG = "tag:yaml.org,2002:"


def yaml_settings(data: bytes) -> dict[str, Any]:
    settings = _document(data) or {}
    if not isinstance(settings, dict):
        raise Unreadable("does not hold names with values")
    return settings


def hydra_overrides(data: bytes) -> dict[str, Any]:
    """What the command line set. It alone names the choice of a config group, as in `model=resnet`."""
    overrides = _document(data) or []
    if not isinstance(overrides, list):
        raise Unreadable("is not a list of overrides")
    pairs = (each.lstrip("+").partition("=") for each in overrides if isinstance(each, str))
    return {name: scalar(value) for name, is_set, value in pairs if is_set and not name.startswith("~")}


def _document(data: bytes) -> Any:
    """Composing builds no object, whatever the tags say, and expands no alias."""
    try:
        node = yaml.compose(data, yaml.SafeLoader)
        return node and _value(node, {})
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise Unreadable("is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from None


def _value(node: yaml.Node, known: dict[int, Any]) -> Any:
    """The aliases of a node share its value, and one within the node itself is left out."""
    if id(node) not in known:
        known[id(node)] = LEFT_OUT
        known[id(node)] = _converted(node, known)
    return known[id(node)]


def _converted(node: yaml.Node, known: dict[int, Any]) -> Any:
    kind, _, name = node.tag.removeprefix(_YAML_TAG).partition(":")
    if isinstance(node, yaml.ScalarNode):
        if kind == "binary":
            return LEFT_OUT
        return name or (None if kind == "null" else node.value if node.style else scalar(node.value))
    if isinstance(node, yaml.SequenceNode):
        items = [_value(each, known) for each in node.value]
        return from_call(name, items) if name else items
    fields = {key.value: _value(each, known) for key, each in node.value if isinstance(key, yaml.ScalarNode)}
    if kind in ("python/object/new", "python/object/apply"):
        return fields.get("dictitems", fields.get("state", LEFT_OUT))
    merged = fields.pop("<<", None)
    for base in merged if isinstance(merged, list) else [merged]:
        fields = base | fields if isinstance(base, dict) else fields
    return fields
