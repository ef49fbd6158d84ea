"""The scenes of the two imagers that are known by their files' names."""

from collections.abc import Iterable

from allsky.channels import ABI, MODIS, parse_names
from allsky.files import Paths, find_files
from allsky.sources.abi_files import Scan, find_scans, is_abi_file, require_channels
from allsky.sources.modis_files import Granule, find_granules, is_modis_file
from allsky.sources.scene import SceneReader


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
