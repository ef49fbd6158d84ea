"""The networks that a user's script has registered. Nothing is ever imported by a card's say."""

import hashlib
import inspect
import re
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from allsky.errors import UserError

NETWORKS: dict[str, Callable[..., Any]] = {}


def network_named(name: str) -> Callable[..., Any]:
    if name not in NETWORKS:
        raise UserError(
            f"The network '{name}' is not part of allsky. In Python, first call "
            f"allsky.register_model('{name}', ItsClass), as the script that trained it did."
        )
    return NETWORKS[name]


def code_digest(network: Callable[..., Any]) -> str:
    """Changes with the class's own methods and values, and not with comments or line numbers."""
    without_addresses = re.sub(r" at 0x\w+", "", repr(_essence(network, depth=4)))
    return hashlib.sha256(without_addresses.encode()).hexdigest()[:12]


def _essence(value: Any, depth: int) -> object:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_essence(c, depth) for c in value.co_consts]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, partial):
        parts = [value.func, *value.args, value.keywords]
    elif inspect.isfunction(value):
        closure = inspect.getclosurevars(value).nonlocals
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
        parts += [held for name, held in closure.items() if name != "__class__"]
    elif inspect.isclass(value):
        members = vars(value).items()
        parts = [v for name, v in members if inspect.isfunction(v) or not name.startswith("_")]
    else:
        return value
    return [_essence(part, depth - 1) for part in parts] if depth else None
