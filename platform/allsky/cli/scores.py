"""`allsky evaluate`"""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from allsky.cli.options import Json, Model
from allsky.cli.output import print_json, print_table, working

if TYPE_CHECKING:
    from allsky.inference.evaluation import Evaluation
    from allsky.metrics.intervals import Score


def evaluate(
    model: Model,
    store: Annotated[str, typer.Argument(help="A store from `allsky prepare`.")],
    split: Literal["train", "val", "test"] = "test",
    max_samples: Annotated[
        int | None, typer.Option(min=1, help="Score a fixed subset of this size, for each task.")
    ] = None,
    beside: Annotated[
        list[str] | None, typer.Option(help="Another model of the same labels, to score alike.")
    ] = None,
    plot: Annotated[
        str | None, typer.Option(help="For labels: draw samples and curves to this image file.")
    ] = None,
    task: Annotated[list[str] | None, typer.Option(help="Score this task alone.")] = None,
    prompt: Annotated[
        Literal["bank", "random", "searched"], typer.Option(help="Which saved prompt to use.")
    ] = "bank",
    protocol: Annotated[
        Literal["pooled", "paper"], typer.Option(help="`paper` scores image by image.")
    ] = "pooled",
    batch_size: Annotated[int, typer.Option(min=1, help="Queries in a forward pass.")] = 32,
    workers: Annotated[int, typer.Option(min=0, help="Score in this many Ray tasks.")] = 0,
    as_json: Json = False,
) -> None:
    """Score a model beside baselines, with 95% intervals.

    Example: allsky evaluate models:/first/latest abi.zarr
    """
    from allsky.api.evaluate import evaluate

    with working("samples") as progress:
        evaluation = evaluate(
            model,
            store,
            split=split,
            max_samples=max_samples,
            beside=beside or (),
            plot=plot,
            tasks=task or (),
            prompt=prompt,
            protocol=protocol,
            batch_size=batch_size,
            workers=workers,
            progress=progress,
        )
    print_json(evaluation.as_json()) if as_json else print_evaluation(evaluation)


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
