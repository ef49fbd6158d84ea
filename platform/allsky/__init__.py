"""Train, compare and scale weather and satellite foundation models on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from allsky.api.custom import register_model
    from allsky.api.models import load
    from allsky.api.scenes import read_scene
    from allsky.errors import UserError
    from allsky.store.dataset import open_store

__version__ = "0.1.0"
__all__ = ["UserError", "load", "open_store", "read_scene", "register_model"]

# Imported on first use, since each pulls in seconds of libraries that the others do not need.
_HOMES = {
    "UserError": "allsky.errors",
    "load": "allsky.api.models",
    "open_store": "allsky.store.dataset",
    "read_scene": "allsky.api.scenes",
    "register_model": "allsky.api.custom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'allsky' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
