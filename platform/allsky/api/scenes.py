"""Reading one raw scene."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from allsky.errors import UserError, listing
from allsky.files import Paths
from allsky.sources.abi_files import Scan
from allsky.sources.known_scenes import find_scenes, open_scene
from allsky.sources.scene import whole_scene

if TYPE_CHECKING:
    import xarray as xr


def read_scene(paths: Paths, allow_missing: Iterable[str] = ()) -> "xr.DataArray":
    """One MODIS granule or ABI scan at 1 km: `values` (channel, y, x), with `lat` and `lon` (y, x).

    Values are percent and kelvin, in SatVision's order, and NaN where missing. A band that the
    files lack is an error, unless it is named in `allow_missing`.
    """
    scenes = find_scenes(paths)
    if len(scenes) > 1:
        kind = "scans" if isinstance(scenes[-1], Scan) else "granules"
        raise UserError(
            f"These files hold {len(scenes)} {kind} ({listing(scene.id for scene in scenes)}). "
            "Give the files of one."
        )
    scene = whole_scene(reader := open_scene(scenes[0], allow_missing))
    for error in getattr(reader, "set_aside", ()):
        raise error
    return scene
