"""Ctrl-C and SIGTERM, as requests to stop at the next good moment."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_log = logging.getLogger(__name__)


class Stop:
    """Set by the first signal. A second one does not wait."""

    def __init__(self, on_set: Callable[[], None]) -> None:
        self._on_set, self._signal = on_set, 0

    def is_set(self) -> bool:
        return bool(self._signal)

    def sleep(self, seconds: float) -> None:
        """For a wait with nothing to save."""
        time.sleep(seconds)
        self.obey()

    def obey(self) -> None:
        """End as the signal would have, if there was one."""
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signal:
            raise SystemExit(128 + self._signal)

    def _hear(self, number: int, _frame: object) -> None:
        self.obey()
        self._signal = number
        self._on_set()
        _log.info("Stopping after a checkpoint. Interrupt again to stop at once.")


@contextmanager
def deferred_signals(on_set: Callable[[], None] = lambda: None) -> Iterator[Stop]:
    stop = Stop(on_set)
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stop._hear) for number in _SIGNALS if on_main_thread}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
