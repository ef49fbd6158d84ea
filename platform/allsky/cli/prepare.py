"""`allsky prepare …`"""

from typing import Annotated, Literal

import typer

from allsky.cli.options import Json
from allsky.cli.output import print_fields, working

app = typer.Typer(no_args_is_help=True, help="Turn raw files into a store, or extend one.")

Inputs = Annotated[list[str], typer.Argument(help="Files, or folders to search.")]
Out = Annotated[str, typer.Option(help="The store to create or extend.")]
Split = Annotated[
    Literal["train", "val", "test"] | None, typer.Option(help="Put all the input in this split.")
]
Workers = Annotated[int, typer.Option(min=0, help="Read in this many Ray tasks; 0 uses no Ray.")]


@app.command()
def abi(
    inputs: Inputs,
    out: Out,
    allow_missing: Annotated[
        list[str] | None,
        typer.Option(metavar="CHANNEL", help="Store this channel as missing where it has no file."),
    ] = None,
    split: Split = None,
    workers: Workers = 0,
    as_json: Json = False,
) -> None:
    """Cut GOES ABI L1b files into 1 km chips of SatVision's 14 channels.

    Example: allsky prepare abi goes17/ --out abi.zarr
    """
    from allsky.api.prepare import prepare_abi

    with working("scans") as progress:
        result = prepare_abi(
            inputs,
            out,
            allow_missing=allow_missing or (),
            split=split,
            workers=workers,
            progress=progress,
        )
    print_fields(result, as_json)


@app.command()
def chips(
    inputs: Inputs, out: Out, split: Split = None, workers: Workers = 0, as_json: Json = False
) -> None:
    """Import the SatVision authors' .npy arrays and WebDataset tars.

    Example: allsky prepare chips shards/ --out modis.zarr
    """
    from allsky.api.prepare import prepare_chips

    with working("files") as progress:
        result = prepare_chips(inputs, out, split=split, workers=workers, progress=progress)
    print_fields(result, as_json)
