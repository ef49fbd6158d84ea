"""Sending to MLflow from a thread, so that training neither waits for it nor fails with it."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from allsky.errors import without_secrets

_SEND_EVERY_S = 5.0
_REFUSED = (400, 404, 413)

_log = logging.getLogger(__name__)


def _may_pass(error: Exception) -> bool:
    from mlflow import MlflowException

    if isinstance(error, MlflowException):
        return error.get_http_status_code() not in _REFUSED
    return isinstance(error, OSError)


class Outbox:
    """Makes calls in order. While the tracker is away they are kept, and tried again."""

    def __init__(self, flush: Callable[[], None]) -> None:
        """`flush` follows each round of calls."""
        self._flush, self._calls = flush, deque[Callable[[], None]]()
        self._closing, self._abandoned, self._away = threading.Event(), threading.Event(), False
        self._thread = threading.Thread(target=self._send_all, daemon=True)
        self._thread.start()

    def post(self, call: Callable[[], None]) -> None:
        self._calls.append(call)

    def close(self, patience_s: float) -> bool:
        """Whether everything was sent in this time."""
        self._closing.set()
        try:
            self._thread.join(patience_s)
        finally:
            self._abandoned.set()
        return not self._thread.is_alive()

    def _send_all(self) -> None:
        while not self._abandoned.is_set():
            last_round = self._closing.wait(_SEND_EVERY_S)
            self.post(self._flush)
            if self._send_round() and last_round:
                return
            if last_round:
                self._abandoned.wait(1)

    def _send_round(self) -> bool:
        for _ in range(len(self._calls)):
            try:
                self._calls[0]()
            except Exception as error:
                if _may_pass(error):
                    if not self._away:
                        _log.warning(
                            "MLflow does not answer. Training goes on, and the gap will be "
                            "filled. (%.200s)",
                            without_secrets(error),
                        )
                    self._away = True
                    return False
                _log.warning("An entry could not be tracked: %.200s", without_secrets(error))
            self._calls.popleft()
        if self._away:
            _log.info("MLflow answers again.")
        self._away = False
        return True
