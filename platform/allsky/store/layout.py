"""The variables of each kind of store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from allsky.channels import channel
from allsky.store import packing

TIME_DTYPE = "datetime64[s]"


@dataclass(frozen=True)
class Variable:
    """An array with one row per sample."""

    dtype: Any
    fill: Any
    attributes: dict[str, Any] = field(default_factory=dict)
    dimensions: dict[str, int] = field(default_factory=dict)
    """The sizes of one sample. A variable without any is a coordinate."""


@dataclass(frozen=True)
class Layout:
    """All that a store holds beside its splits."""

    sample_dimension: str
    variables: dict[str, Variable]
    labels: dict[str, tuple[str, Sequence[str]]] = field(default_factory=dict)
    """Fixed text coordinates, each as its dimension and its values."""


TIME = Variable(
    np.int64,
    np.iinfo(np.int64).min,
    {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"},
)


def _degrees(units: str, long_name: str) -> Variable:
    return Variable(np.float32, np.nan, {"units": units, "long_name": long_name})


CHIP_COORDINATES = {
    "time": TIME,
    "lat": _degrees("degrees_north", "latitude of the chip's centre"),
    "lon": _degrees("degrees_east", "longitude of the chip's centre"),
    "solar_zenith": _degrees("degree", "solar zenith angle at the chip's centre"),
    "view_zenith": _degrees("degree", "view zenith angle at the chip's centre"),
    "grid_lon": _degrees("degrees_east", "longitude of the geostationary grid"),
    "grid_row": Variable(np.int32, -1, {"long_name": "first row in the 1 km full disk"}),
    "grid_column": Variable(np.int32, -1, {"long_name": "first column in the 1 km full disk"}),
}


def chip_layout(channels: Sequence[str]) -> Layout:
    """The layout of a chip store with these channels."""
    units = [channel(name).unit for name in channels]
    chips = Variable(
        np.uint16,
        packing.FILL,
        {
            "long_name": "top-of-atmosphere reflectance or brightness temperature",
            "units": " or ".join(dict.fromkeys(units)),
            "comment": "The coordinate `unit` gives each channel's unit.",
            "scale_factor": packing.SCALE,
            "add_offset": packing.OFFSET,
            "_FillValue": packing.FILL,
        },
        {"channel": len(channels), "y": packing.CHIP_PX, "x": packing.CHIP_PX},
    )
    return Layout(
        "chip",
        {"chips": chips, **CHIP_COORDINATES},
        {"channel": ("channel", channels), "unit": ("channel", units)},
    )
