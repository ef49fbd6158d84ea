"""Reading one raw scene."""

from collections.abc import Iterable

import xarray as xr

from allsky.errors import UserError, listing
from allsky.files import Paths
from allsky.sources.abi import AbiReader
from allsky.sources.abi_files import find_scans, require_channels


def read_scene(paths: Paths, allow_missing: Iterable[str] = ()) -> xr.DataArray:
    """One ABI scan on the 1 km grid: `values` (channel, y, x), with `lat` and `lon` (y, x).

    Values are percent and kelvin, in SatVision's order, and NaN where missing. A channel that has
    no file is an error, unless it is named in `allow_missing`.
    """
    scans = find_scans(paths)
    if len(scans) > 1:
        raise UserError(
            f"These files hold {len(scans)} scans ({listing(scan.id for scan in scans)}). "
            "Give the files of one."
        )
    require_channels(scans, allow_missing)
    return AbiReader(scans[0]).scene()
