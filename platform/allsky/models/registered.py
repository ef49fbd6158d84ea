"""The networks that a user's script has registered. Nothing is ever imported by a card's say."""

import hashlib
import inspect
import re
from collections.abc import Callable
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
    """Changes with the class's own methods, and not with comments or line numbers."""

    def essence(code: CodeType) -> list[object]:
        constants = [
            essence(c)
            if isinstance(c, CodeType)
            else sorted(map(repr, c))
            if isinstance(c, frozenset)
            else c
            for c in code.co_consts
        ]
        return [code.co_code, code.co_names, constants]

    members = vars(network).values() if inspect.isclass(network) else [network]
    codes = [(essence(m.__code__), m.__defaults__) for m in members if inspect.isfunction(m)]
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(codes)).encode()).hexdigest()[:12]
