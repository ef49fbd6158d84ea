"""Every metric of a run, in a file beside its checkpoints.

Events reach the tracker a moment after the loop emits them, so a crash can leave a checkpoint whose
metrics were never tracked. The journal has them. A bucket's objects cannot be appended to, so there
it is a series of parts, one before each checkpoint.
"""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from allsky.buckets import in_bucket
from allsky.train.events import Event, Measured, Reporter, Saving


def journalled(report: Reporter, file: Path) -> Reporter:
    """A reporter that writes measurements down before it passes events on."""
    unwritten: list[dict[int, dict[str, float]]] = []

    def write_then_report(event: Event) -> None:
        if isinstance(event, Measured):
            unwritten.append(event.by_step)
        if unwritten and (isinstance(event, Saving) or not in_bucket(file)):
            append_to_journal(file, unwritten)
            unwritten.clear()
        report(event)

    return write_then_report


def append_to_journal(file: Path, measurements: Iterable[dict[int, dict[str, float]]]) -> None:
    # The line break comes first, to part each line from one that a crash cut short.
    text = "".join("\n" + json.dumps(by_step) for by_step in measurements)
    if in_bucket(file):
        file.with_name(f"{file.name}.{time.time_ns()}").write_text(text)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as lines:
        lines.write(text)


def read_journal(file: Path) -> Iterator[tuple[int, dict[str, float]]]:
    """Steps and their metrics, as written. A step that was replayed comes twice."""
    for part in sorted(file.parent.glob(f"{file.name}*")):
        with part.open() as lines:
            for line in lines:
                with suppress(json.JSONDecodeError):
                    yield from ((int(step), metrics) for step, metrics in json.loads(line).items())
