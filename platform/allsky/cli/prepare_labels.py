"""The `allsky prepare` commands that make labelled stores."""

from typing import Annotated, Literal

import typer

from allsky.cli.options import Json
from allsky.cli.prepare_options import AllowMissing, Inputs, Out, Split, Workers, run


def clouds(
    context: typer.Context,
    inputs: Inputs,
    out: Out,
    max_gap_minutes: Annotated[
        float | None,
        typer.Option("--max-gap", metavar="MINUTES", help="From scan to radar. Default: 7.5."),
    ] = None,
    max_view_zenith: Annotated[
        float | None, typer.Option(metavar="DEGREES", help="Of ABI's view. Default: 60.")
    ] = None,
    night: Annotated[bool, typer.Option("--night", help="Keep night and twilight too.")] = False,
    stride: Annotated[
        int | None,
        typer.Option(metavar="PROFILES", help="Between curtains. Default: 91. The paper's is 45."),
    ] = None,
    allow_missing: AllowMissing = None,
    split: Split = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Cut ABI chips along CloudSat's track, or import the SatVision authors' .npz samples.

    Example: allsky prepare clouds goes16/ cloudsat/ --out clouds.zarr
    """
    from allsky.api.prepare import prepare_clouds

    run(prepare_clouds, "files", context)


def labels(
    context: typer.Context,
    store: Annotated[str, typer.Argument(help="A store of chips, which is left as it is.")],
    inputs: Annotated[list[str], typer.Argument(help="GeoTIFF, NetCDF or CSV files, or folders.")],
    out: Out,
    variable: Annotated[
        str | None, typer.Option(help="The band, variable or column, if there are several.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option(metavar="ID=NAME,…", help="The classes in the files.")
    ] = None,
    unit: Annotated[
        str | None, typer.Option(help="The unit, if the labels are a quantity.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="VALUE,…", help="What stands for unlabelled.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What to call the labels.")] = None,
    per: Annotated[
        Literal["pixel", "chip"],
        typer.Option(help="`chip` takes the commonest class, or the mean."),
    ] = "pixel",
    static: Annotated[bool, typer.Option("--static", help="The labels hold at any time.")] = False,
    max_gap_minutes: Annotated[
        float, typer.Option("--max-gap", metavar="MINUTES", help="From a chip to its labels.")
    ] = 30,
    split: Split = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Join your own label rasters or points to a store's chips, in a new store.

    Example: allsky prepare labels abi.zarr map.tif --static --classes 1=sea,2=land --out map.zarr
    """
    from allsky.api.prepare import prepare_labels

    run(prepare_labels, "scenes", context)
