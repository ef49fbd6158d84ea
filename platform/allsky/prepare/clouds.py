"""ABI chips centred on CloudSat's track, each with the curtain that the radar saw there."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import numpy as np
from pyproj import Geod

from allsky.channels import ABI
from allsky.errors import UserError
from allsky.files import Paths, find_files
from allsky.prepare.chips import usable
from allsky.prepare.composite import MAX_SOLAR_ZENITH_DEGREES
from allsky.prepare.fill import Block, OnePart, Plan
from allsky.sources.abi import AbiReader
from allsky.sources.abi_files import Scan, is_abi_file, require_channels
from allsky.sources.cloud_samples import is_sample_file
from allsky.sources.cloudsat import ORBIT_NAMES, Orbit, Profiles, is_cloudsat_file, read_profiles
from allsky.sources.scene import locate
from allsky.store import splits
from allsky.store.layout import TIME_DTYPE
from allsky.store.packing import CHIP_PX, pack
from allsky.store.record import CURTAIN_PROFILES, Labels, StoreRecord

_MIDDLE_PROFILE, _MIDDLE_PX = CURTAIN_PROFILES // 2, CHIP_PX // 2
_LONGEST_SCAN = timedelta(minutes=15)
_MINUTE = np.timedelta64(1, "m")
_BLOCK_CHIPS = 32


@dataclass(frozen=True)
class Limits:
    """Which curtains are kept."""

    max_gap_minutes: float = 7.5
    """Half the time between full disks before April 2019, when it became ten minutes."""
    max_view_zenith: float = 60
    night: bool = False
    stride: int = CURTAIN_PROFILES

    def __post_init__(self) -> None:
        if not (0 < self.max_gap_minutes <= 180 and 0 < self.max_view_zenith <= 90):
            raise UserError(
                "--max-gap takes over 0 and up to 180 minutes, and --max-view-zenith over 0 and "
                "up to 90 degrees."
            )
        if self.stride < 1:
            raise UserError("--stride takes at least 1 profile.")

    @property
    def options(self) -> dict[str, str]:
        return {
            "--max-gap": f"{self.max_gap_minutes:g}",
            "--max-view-zenith": f"{self.max_view_zenith:g}",
            "--stride": str(self.stride),
        } | ({"--night": "on"} if self.night else {})

    @property
    def reasons(self) -> tuple[str, ...]:
        """For leaving a curtain out, in the order in which `_judge` tests them."""
        return (
            "curtains outside the scans' sectors",
            f"curtains over {self.max_gap_minutes:g} minutes from a scan of them (--max-gap)",
            f"curtains viewed at over {self.max_view_zenith:g}° (--max-view-zenith)",
            f"curtains with the sun over {MAX_SOLAR_ZENITH_DEGREES}° from the zenith (--night)",
        )


@dataclass(frozen=True)
class Overpass(OnePart):
    """An orbit, with the scans of its time."""

    orbit: Orbit
    scans: tuple[Scan, ...]
    limits: Limits

    @property
    def id(self) -> str:
        return f"CloudSat_{self.orbit.number}"

    @property
    def files(self) -> list[Path]:
        return [self.orbit.file, *(file for scan in self.scans for file in scan.files.values())]

    def blocks(self) -> Iterator[Block]:
        if not self.scans:
            yield Block(skipped={"orbits with no scan in their time": 1})
            return
        profiles = read_profiles(self.orbit)
        rays = _segments(profiles, self.limits.stride)
        observed = np.isfinite(profiles.cloud[rays, -1]).mean(axis=1) > 0.5
        observed &= np.isfinite(profiles.lon[rays]).all(axis=1)  # decoders need the whole track
        rays = rays[observed]
        verdicts = [self._judge(scan, profiles, rays[:, _MIDDLE_PROFILE]) for scan in self.scans]
        passed, gaps = (np.array(part) for part in zip(*verdicts, strict=True))  # (scan, curtain)
        reasons, most = self.limits.reasons, passed.max(axis=0)
        yield Block(
            skipped=Counter(reasons[n] for n in most[most < len(reasons)])
            | Counter(
                {"curtains mostly of bad rays, or with an unplaced one": int(np.sum(~observed))}
            )
        )
        nearest = np.where(passed == len(reasons), np.abs(gaps), np.inf).argmin(axis=0)
        for number, scan in enumerate(self.scans):
            if len(own := np.flatnonzero((nearest == number) & (most == len(reasons)))):
                with closing(AbiReader(scan)) as reader:
                    for some in np.array_split(own, -(-len(own) // _BLOCK_CHIPS)):
                        yield self._cut(reader, profiles, rays[some], gaps[number, some])

    def _judge(
        self, scan: Scan, profiles: Profiles, middles: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many of the limits each curtain passes in a row, and its gap in minutes."""
        one_channel = replace(scan, files=dict([max(scan.files.items())]))
        with closing(AbiReader(one_channel)) as reader:
            rows, columns = np.rint(reader.pixels(profiles.lon[middles], profiles.lat[middles]))
            solar_zenith, view_zenith = reader.zeniths(rows, columns)
        # ABI sweeps from north to south, and takes ten minutes over a full disk.
        swept_minutes = (scan.end - scan.time).total_seconds() / 60 * rows / reader.height
        gaps = (profiles.time[middles] - np.datetime64(scan.time)) / _MINUTE - swept_minutes
        tests = (
            (np.minimum(rows, columns) >= _MIDDLE_PX)
            & (np.minimum(reader.height - rows, reader.width - columns) >= _MIDDLE_PX),
            np.abs(gaps) <= self.limits.max_gap_minutes,
            view_zenith <= self.limits.max_view_zenith,
            (solar_zenith <= MAX_SOLAR_ZENITH_DEGREES) | self.limits.night,
        )
        return np.cumprod(tests, axis=0).sum(axis=0), gaps

    def _cut(
        self, reader: AbiReader, profiles: Profiles, rays: np.ndarray, gaps: np.ndarray
    ) -> Block:
        # At the ground, with no shift for parallax: that would need the height that is sought.
        rows, columns = reader.pixels(profiles.lon[rays], profiles.lat[rays])
        middles = np.rint([rows[:, _MIDDLE_PROFILE], columns[:, _MIDDLE_PROFILE]]).astype(int)
        tops, lefts = middles - _MIDDLE_PX
        chips = np.empty((len(rays), len(ABI), CHIP_PX, CHIP_PX), np.uint16)
        for place, name in enumerate(ABI):
            for number in np.argsort(tops):
                strip = reader.read(name, tops[number], tops[number] + CHIP_PX, pack)
                chips[number, place] = strip[:, lefts[number] : lefts[number] + CHIP_PX]
        samples = locate(reader, *middles)
        below_lon, below_lat, _ = np.multiply.outer(reader.satellite, np.ones(len(rays)))
        azimuth, _, _ = Geod(ellps="GRS80").inv(
            samples["lon"], samples["lat"], below_lon, below_lat
        )
        samples |= {
            "chips": chips,
            "labels": np.where(np.isnan(rows)[..., None], np.nan, profiles.cloud[rays]),
            "track_y": rows - tops[:, None],
            "track_x": columns - lefts[:, None],
            "track_lon": profiles.lon[rays],
            "track_lat": profiles.lat[rays],
            "view_azimuth": azimuth % 360,
            "time": np.full(len(rays), reader.time, TIME_DTYPE),
            "time_gap": gaps,
            **splits.orbit_blocks(np.full(len(rays), self.orbit.number)),
            # Neighbouring chips overlap, so midnight must not part an orbit.
            "episode_time": np.full(len(rays), self.orbit.start, TIME_DTYPE),
        }
        return usable(samples, reader.missing_channels, reader.synthetic or profiles.synthetic)


def _segments(profiles: Profiles, stride: int) -> np.ndarray:
    """The rays (curtain, profile), from north to south, as the rows of a chip run."""
    firsts = np.arange(0, len(profiles.time) - CURTAIN_PROFILES + 1, stride)
    rays = firsts[:, None] + np.arange(CURTAIN_PROFILES)
    northward = np.nansum(np.diff(profiles.lat[rays]), axis=1, keepdims=True) > 0
    return np.where(northward, rays[:, ::-1], rays)


def sort_inputs(paths: Paths) -> tuple[list[Path], list[Path], list[Path]]:
    """The files of orbits, of scans and of ready samples: either the first two, or the last."""
    tests = (is_cloudsat_file, is_abi_file, is_sample_file)
    kinds = "CloudSat orbits, ABI L1b files (both under their archives' names) or .npz samples"
    files = find_files(paths, lambda file: any(test(file) for test in tests), kinds)
    orbits, scans, samples = (list(filter(test, files)) for test in tests)
    if samples and (orbits or scans):
        raise UserError("These are both .npz samples and raw files. Give each kind its own store.")
    if not samples and not (orbits and scans):
        lacking = "ABI L1b files" if orbits else ORBIT_NAMES
        raise UserError(f"Found no {lacking}. Give both the scans and the orbits.")
    return orbits, scans, samples


def plan_clouds(
    orbits: Sequence[Orbit],
    scans: Sequence[Scan],
    limits: Limits,
    allow_missing: Iterable[str] = (),
) -> Plan:
    """`orbits` and `scans` are oldest first."""
    gap, starts = timedelta(minutes=limits.max_gap_minutes), [scan.time for scan in scans]
    overpasses = []
    for orbit in orbits:
        first = bisect_left(starts, orbit.start - gap - _LONGEST_SCAN)
        near = scans[first : bisect_right(starts, orbit.end + gap)]
        during = tuple(scan for scan in near if scan.end >= orbit.start - gap)
        require_channels(during, allow_missing)
        overpasses.append(Overpass(orbit, during, limits))
    if not (met := [overpass.orbit.start for overpass in overpasses if overpass.scans]):
        raise UserError(
            f"The orbits ({orbits[0].start} to {orbits[-1].end} UTC) and the scans ({starts[0]} to "
            f"{scans[-1].end}) never meet in time. Give scans that were made during the orbits."
        )
    record = StoreRecord(
        kind="chips",
        channels=ABI,
        labels=Labels.cloud_curtains(orbits[0].product),
        options=limits.options,
        split_rule="date" if splits.has_enough_days(np.array(met, TIME_DTYPE)) else "orbit",
    )
    if_empty = "The orbits and the scans never meet within the limits"
    return Plan(overpasses, record, scene_count=len(met), if_empty=if_empty)
