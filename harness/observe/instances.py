"""Finds the live objects of a class, for what no hook has seen being made."""

import gc
from collections.abc import Iterator
from itertools import chain, compress, starmap
from typing import Any

from torch import nn


def instances_of(*bases: type) -> list[Any]:
    """Takes about as long as a full garbage collection.

    No other thread may run while all objects are listed: it would fail to finish a tuple that it builds.
    So the list is filled, searched and emptied by iterators within one native call, which holds the GIL.
    """
    type_ids = {id(kind) for base in bases for kind in _with_subclasses(base)}
    objects: list[Any] = []
    fill: Iterator[Any] = filter(None, map(objects.extend, starmap(gc.get_objects, [()])))
    search = compress(objects, map(type_ids.__contains__, map(id, map(type, objects))))
    empty: Iterator[Any] = iter(objects.clear, None)
    return list(chain(fill, search, empty))


def live_modules() -> list[nn.Module]:
    """Not those whose `__init__` has yet to run."""
    return [module for module in instances_of(nn.Module) if "_modules" in vars(module)]


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(each for child in children for each in _with_subclasses(child))]
