"""The `fit-law` command, and scaling laws for the terminal."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from allsky.cli.options import Json
from allsky.cli.output import print_json, print_table

Column = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column, if its name is unusual or several would do."),
]
_UNKNOWNS = ("E", "A", "alpha", "B", "beta", "R")
_OPTIMUM = ("parameters", "samples", "loss")


def fit_law(
    source: Annotated[str, typer.Argument(help="A CSV of runs, or a study's name or folder.")],
    budget: Annotated[
        list[float] | None,
        typer.Option(metavar="FLOPS", help="Give the best size and data for this compute."),
    ] = None,
    drop_highest: Annotated[
        int, typer.Option(min=0, metavar="K", help="Leave out the K highest losses.")
    ] = 0,
    plot: Annotated[str | None, typer.Option(help="Draw the law to this image file.")] = None,
    parameters_column: Column = None,
    samples_column: Column = None,
    flops_column: Column = None,
    loss_column: Column = None,
    distinct_samples_column: Column = None,
    run_column: Column = None,
    seed_column: Column = None,
    as_json: Json = False,
) -> None:
    """Fit L = E + A/N^alpha + B/D^beta to runs of N parameters that saw D samples.

    Example: allsky fit-law runs.csv --budget 1e21 --plot law.png
    """
    from allsky.api.fit_law import fit_law

    columns = {
        "parameters": parameters_column,
        "samples": samples_column,
        "flops": flops_column,
        "loss": loss_column,
        "distinct_samples": distinct_samples_column,
        "run": run_column,
        "seed": seed_column,
    }
    summary = fit_law(
        source,
        budgets=budget or (),
        drop_highest=drop_highest,
        plot=plot,
        columns={role: name for role, name in columns.items() if name},
    )
    print_json(summary) if as_json else print_law(summary)


def print_law(summary: Mapping[str, Any]) -> None:
    """What `Law.summary` gives, with the verdict first."""
    data = " of SYNTHETIC data" if summary.get("synthetic") else ""
    print(
        f"L = E + A/N^alpha + B/D^beta, from {summary['points']} points{data} "
        f"(runs: {summary['runs']}, sizes: {summary['sizes']})."
    )
    if not summary["determined"]:
        print("\nThese points cannot determine the law. Do not rely on the values below.")
        for doubt in summary["doubts"]:
            print(f"- {doubt}")
    print()
    print_table(
        ["", "value", "95% interval"],
        ([name, *_cells(summary[name])] for name in _UNKNOWNS if summary[name]),
    )
    for optimum in summary["optima"]:
        print()
        print_table(
            [f"Best for {optimum['flops']:.3g} FLOPs", "value", "95% interval"],
            ([name, *_cells(optimum[name])] for name in _OPTIMUM),
        )
    if check := summary["check"]:
        inside = "" if check["inside"] is None else f"; {check['inside']} lie in their interval"
        print(
            f"\nCheck: a fit without the largest points ({len(check['predictions'])}) misses them "
            f"by {check['mean_error']:.2%} on average and {check['worst_error']:.2%} at worst"
            f"{inside}."
        )
    if summary["held_out"]:
        print()
        print_table(
            ["Held out: N", "D", "loss", "predicted", "95% interval", "error"],
            (
                [
                    *(f"{row[name]:.4g}" for name in _OPTIMUM),
                    *_cells(row["predicted"]),
                    f"{row['error']:+.2%}",
                ]
                for row in summary["held_out"]
            ),
        )
    if notes := [note for note in summary["notes"] if note not in summary["doubts"]]:
        print("", *notes, sep="\n")
    if summary.get("plot"):
        print(f"\nPlot: {summary['plot']}")


def _cells(estimate: Mapping[str, float | None]) -> tuple[str, str]:
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    return (
        "unknown" if value is None else f"{value:.4g}",
        "unknown" if low is None or high is None else f"{low:.4g} to {high:.4g}",
    )
