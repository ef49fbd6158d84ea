"""A file in an archive, the ways in which reading it fails, and trying again."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from allsky.errors import UserError

MAX_FILES = 1_000_000
"""In one request. A year of full-disk scans in 14 channels is 736,000."""
RETRY_WAITS_S: tuple[float, ...] = (1, 2, 4, 8, 16)

T = TypeVar("T")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RemoteFile:
    url: str
    path: str
    """Where it goes, below the user's folder."""
    size_bytes: int
    size_is_exact: bool = True
    revision: str = ""
    """Changes with the content, so that parts of two contents are never joined."""


@dataclass(frozen=True)
class Listing:
    """The files of a request, and counts of what was left out, by reason."""

    files: list[RemoteFile]
    left_out: dict[str, int] = field(default_factory=dict)


class Body(NamedTuple):
    """A file's bytes from `start_byte` on, which is 0 if the server would not skip any."""

    start_byte: int
    total_bytes: int
    chunks: Iterator[bytes]


Opener = Callable[[RemoteFile, int], AbstractContextManager[Body]]
"""Opens a file at a byte. It raises `Failure`, or `UserError` if no other file can work either."""


class Failure(Exception):
    """One request failed."""

    def __init__(self, reason: object) -> None:
        # Archives redirect to signed addresses, whose query is a credential.
        super().__init__(re.sub(r"\?\S+", "", str(reason)))


class PassingFailure(Failure):
    """One request failed, and the same again may work."""


def retrying(action: Callable[[], T], wait: Callable[[float], object]) -> T:
    for wait_s in RETRY_WAITS_S:
        try:
            return action()
        except PassingFailure:
            wait(wait_s)
    return action()


def asking(what: str, question: Callable[[], T]) -> T:
    """The answer to a question without which nothing can be downloaded."""

    def wait(wait_s: float) -> None:
        _log.info("%s failed. Trying again in %g s.", what, wait_s)
        time.sleep(wait_s)

    try:
        return retrying(question, wait)
    except Failure as error:
        raise UserError(
            f"{what} failed. Check the network, or try again later. ({error})"
        ) from None


def require_within_limit(files: float) -> None:
    if files > MAX_FILES:
        raise UserError(
            f"That is about {files:,.0f} files, and one download takes {MAX_FILES:,} at most. "
            "Ask for a shorter period at a time."
        )
