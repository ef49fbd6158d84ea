"""Reading one raw scene."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from allsky.channels import ABI, MODIS, parse_names
from allsky.errors import UserError, listing
from allsky.files import Paths, find_files
from allsky.sources.abi_files import Scan, find_scans, is_abi_file, require_channels
from allsky.sources.modis_files import Granule, find_granules, is_modis_file
from allsky.sources.scene import SceneReader, whole_scene

if TYPE_CHECKING:
    import xarray as xr


def find_scenes(paths: Paths) -> list[Scan | Granule]:
    """The ABI scans, then the MODIS granules, among files and folders."""
    description = "ABI or MODIS L1b files under their archives' names"
    files = find_files(paths, lambda file: is_abi_file(file) or is_modis_file(file), description)
    abi, modis = (list(filter(test, files)) for test in (is_abi_file, is_modis_file))
    return [*(find_scans(abi) if abi else ()), *(find_granules(modis) if modis else ())]


def open_scene(scene: Scan | Granule, allow_missing: Iterable[str] | None) -> SceneReader:
    """With None, any band may be missing."""
    if isinstance(scene, Granule):
        from allsky.sources.modis import ModisReader

        return ModisReader(
            scene, MODIS if allow_missing is None else parse_names(allow_missing, MODIS)
        )
    from allsky.sources.abi import AbiReader

    require_channels([scene], ABI if allow_missing is None else allow_missing)
    return AbiReader(scene)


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
