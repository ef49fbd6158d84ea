"""Every metric of a run, in a file beside its checkpoints.

Events reach the tracker a moment after the loop emits them, so a crash can leave a checkpoint whose
metrics were never tracked. The journal has them.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from allsky.train.events import Event, Measured, Reporter


def journalled(report: Reporter, file: Path) -> Reporter:
    """A reporter that writes measurements down before it passes events on."""
    file.parent.mkdir(parents=True, exist_ok=True)

    def write_then_report(event: Event) -> None:
        if isinstance(event, Measured):
            with file.open("a") as lines:
                # The line break comes first, to part this line from one that a crash cut short.
                lines.write("\n" + json.dumps(event.by_step))
        report(event)

    return write_then_report


def read_journal(file: Path) -> Iterator[tuple[int, dict[str, float]]]:
    """Steps and their metrics, as written. A step that was replayed comes twice."""
    with suppress(FileNotFoundError), file.open() as lines:
        for line in lines:
            with suppress(json.JSONDecodeError):
                yield from ((int(step), metrics) for step, metrics in json.loads(line).items())
