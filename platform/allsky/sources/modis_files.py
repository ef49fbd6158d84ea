"""Finding MODIS 1 km L1B granules and their geolocation files, by their names alone."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from allsky.errors import UserError
from allsky.files import Paths, find_files

# MOD is Terra's. MYD is Aqua's, as is MAC, the subsets along CloudSat's track.
_FILE_NAME = re.compile(
    r"M(?P<platform>OD|YD|AC)(?P<product>021KM|021S[01]|03|03S[01])"
    r"\.A(?P<start>\d{7}\.\d{4})\.(?P<version>\d{3}.*)\.hdf",
    re.IGNORECASE,
)
# Of one granule, the full width is preferred to the 200 km subset, and that to the 10 km one.
_PRODUCTS = ("021S0", "021S1", "021KM")


@dataclass(frozen=True)
class Granule:
    """Five minutes of one satellite."""

    platform: str
    time: datetime
    file: Path
    geolocation_file: Path | None = None

    @property
    def id(self) -> str:
        return f"{self.platform}_{self.time:%Y%m%dT%H%M}"


def is_modis_file(path: Path) -> bool:
    """Whether a file is named as NASA names its 1 km L1B and geolocation files."""
    return bool(_FILE_NAME.fullmatch(path.name))


def granule_of(file: Path) -> Granule:
    """What a file's name says."""
    match = _FILE_NAME.fullmatch(file.name)
    assert match
    try:
        time = datetime.strptime(match["start"], "%Y%j.%H%M")
    except ValueError:
        raise UserError(f"A{match['start']} in the name of {file} is not a time.") from None
    return Granule("terra" if match["platform"].upper() == "OD" else "aqua", time, file)


def find_granules(paths: Paths) -> list[Granule]:
    """Oldest first. Of two processing versions of a granule, the later is used."""
    description = "MODIS 1 km L1B files (named like MOD021KM.A2020153.1030.061.….hdf)"
    files = find_files(paths, is_modis_file, description)
    named = [(match, file) for file in files if (match := _FILE_NAME.fullmatch(file.name))]
    # A near-real-time file is replaced by the standard one of its collection.
    named.sort(key=lambda pair: pair[0]["version"].upper().replace("NRT", "0"))
    newest = {(granule_of(f).id, match["product"].upper()): f for match, f in named}
    granules: dict[str, Granule] = {}
    for (granule_id, product), file in sorted(newest.items(), key=_by_preference):
        if product in _PRODUCTS:
            geolocation = newest.get((granule_id, f"03{product[3:].removeprefix('KM')}"))
            found = granule_of(file)
            granules[granule_id] = Granule(found.platform, found.time, file, geolocation)
    if not granules:
        raise UserError(f"The input has geolocation files, but no {description}.")
    return sorted(granules.values(), key=lambda granule: (granule.time, granule.platform))


def _by_preference(item: tuple[tuple[str, str], Path]) -> int:
    (_, product), _ = item
    return _PRODUCTS.index(product) if product in _PRODUCTS else -1
