"""Fetching files in parallel. A file gets its name only once it is whole."""

import logging
import re
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock

from allsky.errors import UserError
from allsky.files import flush_to_disk
from allsky.sources.archives.remote import Failure, Opener, PassingFailure, RemoteFile, retrying

MAX_FAILURES_IN_A_ROW = 16
"""So many files that run out of tries mean that the network or the archive is down."""

_PLAIN_PATH = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)
_log = logging.getLogger(__name__)


def destination(file: RemoteFile, folder: Path) -> Path:
    if not _PLAIN_PATH.fullmatch(file.path):
        raise UserError(f"The archive lists {file.path!r}, which is no safe name in {folder}.")
    return folder / file.path


def partial_path(file: RemoteFile, folder: Path) -> Path:
    """Hidden, so that `prepare` passes over it."""
    path = destination(file, folder)
    content = zlib.crc32(f"{file.size_bytes} {file.revision}".encode())
    return path.with_name(f".{path.name}.{content:08x}.part")


def missing_bytes(file: RemoteFile, folder: Path) -> int:
    if destination(file, folder).exists():
        return 0
    return max(file.size_bytes - _size_bytes(partial_path(file, folder)), 0)


def free_bytes(folder: Path) -> int:
    """On the disk where `folder` is, or would be."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise UserError(f"{existing} is a file. Give --out a folder.")
    return shutil.disk_usage(existing).free


def _size_bytes(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class Transfer:
    """One pass over a list of files, and its tally."""

    def __init__(self, files: Sequence[RemoteFile], folder: Path, opener: Opener) -> None:
        self.downloaded = self.already_complete = self.received_bytes = 0
        self.failures: dict[str, str] = {}
        self._waiting, self._folder, self._opener = deque(files), folder, opener
        self._failures_in_a_row = 0
        self._tally, self._stopped = Lock(), Event()

    def run(self, threads: int, on_tick: Callable[[], None]) -> None:
        """`on_tick` is called from this thread, a few times a second."""
        with ThreadPoolExecutor(threads) as pool:
            try:
                running = {pool.submit(self._work) for _ in range(threads)}
                while running:
                    ended, running = wait(running, 0.2, FIRST_EXCEPTION)
                    for worker in ended:
                        worker.result()
                    on_tick()
            finally:
                self._stopped.set()

    def _work(self) -> None:
        with suppress(_Stopped):
            while file := self._next():
                try:
                    fetched = retrying(lambda: self._fetch(file), self._stopped.wait)
                except Failure as error:
                    self._count_failure(file, error)
                except OSError as error:
                    raise UserError(
                        f"{file.path} cannot be written in {self._folder}: {error.strerror}. "
                        "Mend that, and run the same command to go on."
                    ) from None
                else:
                    with self._tally:
                        self.downloaded += fetched
                        self.already_complete += not fetched
                        self._failures_in_a_row = 0

    def _next(self) -> RemoteFile | None:
        with self._tally:
            return self._waiting.popleft() if self._waiting else None

    def _count_failure(self, file: RemoteFile, error: Failure) -> None:
        _log.warning("%s failed: %s", file.path, error)
        with self._tally:
            self.failures[file.path] = str(error)
            self._failures_in_a_row += isinstance(error, PassingFailure)
            if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
                raise UserError(
                    f"{MAX_FAILURES_IN_A_ROW} files in a row failed, the last {file.path} "
                    f"({error}). Check the network, and run the same command to go on."
                )

    def _fetch(self, file: RemoteFile) -> bool:
        """Whether the file had to be fetched."""
        self._end_if_stopped()
        path, partial = destination(file, self._folder), partial_path(file, self._folder)
        if path.exists():
            self._require_same_size(file, path)
            return False
        # From the last byte held, since a range that starts at a file's end is an error.
        with self._opener(file, max(_size_bytes(partial) - 1, 0)) as body:
            if file.size_is_exact and body.total_bytes != file.size_bytes:
                raise Failure(f"{body.total_bytes} bytes are sent, and {file.size_bytes} listed")
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("ab") as output:
                output.truncate(body.start_byte)
                for chunk in body.chunks:
                    output.write(chunk)
                    with self._tally:
                        self.received_bytes += len(chunk)
                    self._end_if_stopped()
        if (held_bytes := _size_bytes(partial)) != body.total_bytes:
            raise PassingFailure(f"{held_bytes} of {body.total_bytes} bytes arrived")
        flush_to_disk(partial)
        partial.rename(path)
        for outdated in path.parent.glob(f".{path.name}.*.part"):
            outdated.unlink()
        return True

    def _require_same_size(self, file: RemoteFile, path: Path) -> None:
        held_bytes, true_bytes = _size_bytes(path), file.size_bytes
        if held_bytes != true_bytes and not file.size_is_exact:
            with self._opener(file, 0) as body:
                true_bytes = body.total_bytes
        if held_bytes != true_bytes:
            raise Failure(
                f"a file of that name has {held_bytes} bytes, and the archive's {true_bytes}; "
                "it is untouched, so move it away to get the archive's"
            )

    def _end_if_stopped(self) -> None:
        if self._stopped.is_set():
            raise _Stopped


class _Stopped(Exception):
    """Another thread met an error, or the user pressed Ctrl-C."""
