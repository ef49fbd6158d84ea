"""Score tables for the terminal."""

from typing import TYPE_CHECKING

from allsky.cli.output import print_table

if TYPE_CHECKING:
    from allsky.inference.evaluation import Evaluation
    from allsky.metrics.intervals import Score


def print_evaluation(evaluation: "Evaluation") -> None:
    """A table per task, with the methods side by side."""
    print(
        f"{evaluation.model} on {evaluation.samples} {evaluation.split} samples of data "
        f"{evaluation.data_fingerprint}\n"
        f"Protocol: {evaluation.protocol}. In brackets: 95% interval."
    )
    for task in dict.fromkeys(score.task for score in evaluation.scores):
        cells = {(s.metric, s.method): _cell(s) for s in evaluation.scores if s.task == task}
        metrics, methods = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
        print()
        print_table(
            [task, *methods],
            ([metric, *(cells.get((metric, m), "") for m in methods)] for metric in metrics),
        )
    for note in evaluation.notes:
        print(f"\n{note}")


def _cell(score: "Score") -> str:
    interval = "" if score.low is None else f" [{score.low:.4f}, {score.high:.4f}]"
    return f"{score.value:.4f}{interval}"
