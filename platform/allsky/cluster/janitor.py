"""Ends what is left of a private Ray once its driver has gone, in whatever way.

A worker that is still starting when Ray ends is told by no one, and would wait on alone. All of a
private Ray's processes inherit one mark, by which this process, started beside them, knows them.
"""

import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_MARK = "ALLSKY_PRIVATE_RAY"


@contextmanager
def janitor() -> Iterator[dict[str, str]]:
    """Yields the variable with which to start the processes."""
    mark = secrets.token_hex(8)
    # Its input closes when this block or this process ends. Its own session spares it a Ctrl-C.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield {_MARK: mark}


def _end_marked(mark: str) -> bool:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == mark:
                process.kill()
                found.append(process)
    return bool(found)


if __name__ == "__main__":
    sys.stdin.read()
    while _end_marked(sys.argv[1]):
        pass
