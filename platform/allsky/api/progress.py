"""How the commands tell of their progress."""

import logging
from typing import Protocol

log = logging.getLogger("allsky")


class Progress(Protocol):
    """Called as work advances, with a short note such as the latest loss."""

    def __call__(self, done: int, total: int, note: str = "") -> None: ...


def silently(done: int, total: int, note: str = "") -> None:
    """The `Progress` that shows nothing."""
