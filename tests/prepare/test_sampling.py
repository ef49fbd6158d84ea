import tracemalloc
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import xarray as xr

import allsky
from allsky.api.prepare import prepare_abi
from allsky.channels import MODIS, bands_of
from allsky.demo.noise import smooth_noise
from allsky.errors import UserError
from allsky.maps import serial_map
from allsky.prepare import sampling
from allsky.prepare.fill import Block, OnePart, Plan
from allsky.store.packing import pack
from allsky.store.record import StoreRecord
from support import real_data

CHANNELS = ("modis_3", "modis_2", "modis_6", "modis_31")
SEA, PLANTS, DESERT, SNOW = [8, 2, 1, 290], [9, 30, 16, 296], [18, 38, 48, 315], [80, 75, 7, 264]
PX = 32


@cache
def noise():
    return smooth_noise(512, 1.5, seed=0)


@dataclass(frozen=True)
class Scenes(OnePart):
    """Synthetic chips: any amount of cloud at any height over three grounds, and 1% clear snow."""

    number: int
    files = ()

    @property
    def id(self):
        return str(self.number)

    def blocks(self):
        random, count = np.random.default_rng(self.number), 200
        ground = random.choice(4, count, p=[0.64, 0.25, 0.1, 0.01])
        tops = random.uniform(205, 285, count)
        cloud_values = np.stack([*random.uniform(45, 90, (2, count)), tops / 4 - 35, tops], axis=1)
        corners = random.integers(0, 512 - PX, (count, 2))
        texture = np.array([noise()[y : y + PX, x : x + PX] for y, x in corners])
        amount = np.where(ground == 3, -3, random.normal(0, 1.2, count))[:, None, None]
        cloud = (0.5 + np.tanh(2 * (texture + amount)) / 2)[:, None]
        clear = np.array([SEA, PLANTS, DESERT, SNOW])[ground] + random.normal(0, 1.5, (count, 4))
        values = clear[..., None, None] * (1 - cloud) + cloud_values[..., None, None] * cloud
        yield Block(
            {
                "chips": pack(values),
                "rare": ground == 3,
                "time": np.full(count, self.number, "datetime64[s]"),
                "lat": random.uniform(-20, 80, count),
                "lon": random.uniform(-180, 180, count),
                "solar_zenith": np.zeros(count),
                "block_row": np.zeros(count, int),
                "block_column": self.number * count + np.arange(count),
            }
        )


def drawn(sources, chips):
    plan = Plan([Scenes(n) for n in range(sources)], StoreRecord(kind="chips", channels=CHANNELS))
    plan = sampling.with_sampling(plan, chips, None, None, False, serial_map, lambda *_: None)
    kept = [plan.select(block).samples for source in plan.sources for block in source.blocks()]
    names = ("rare", "lat", "lon", "block_column", "cluster")
    return {name: np.concatenate([samples[name] for samples in kept]) for name in names}


def test_rare_scenes_and_quadrants_are_drawn_evenly_and_smaller_sets_are_nested():
    small, large = drawn(50, 400), drawn(50, 2000)
    assert (len(small["rare"]), len(large["rare"])) == (400, 2000)
    assert small["rare"].mean() >= 5 * 0.01
    quadrants = np.bincount(2 * (small["lat"] < 0) + (small["lon"] < 0))
    assert 65 < quadrants.min() <= quadrants.max() < 135  # the south has a fifth of the input
    assert set(small["block_column"]) < set(large["block_column"])


def test_past_the_pilot_the_count_is_near_and_memory_is_flat(monkeypatch):
    monkeypatch.setattr(sampling, "PILOT_CHIPS", 2000)
    assert len(drawn(40, 1600)["rare"]) == pytest.approx(1600, rel=0.15)
    peaks = []
    for sources in (20, 2000):
        plan = Plan(
            [Scenes(n) for n in range(sources)], StoreRecord(kind="chips", channels=CHANNELS)
        )
        tracemalloc.start()
        sampling.with_sampling(plan, 1000, None, None, False, serial_map, lambda *_: None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_features_are_finite_whatever_is_missing():
    chips = np.full((3, 14, 128, 128), 65535, np.uint16)
    for bands in (bands_of(MODIS), bands_of(["modis_27"] * 14)):
        assert not sampling.cover_features(chips, np.array([0, 90, np.nan]), bands).any()


def test_a_sampled_store_keeps_clusters_extends_by_the_same_rule_and_is_drawn(
    cli, abi_files, tmp_path
):
    store, options = tmp_path / "store", {"allow_missing": ["abi_c02"], "clusters": 3}
    assert prepare_abi(abi_files / "day", store, chips=9, **options)["samples"] == 9
    before = allsky.open_store(store).load()
    assert set(before.cluster.values) == {0, 1, 2}
    with pytest.raises(UserError, match=r"--chips 9.*--chips 12"):
        prepare_abi(abi_files, store, chips=12, **options)
    prepare_abi(abi_files, store, chips=9, **options)
    xr.testing.assert_equal(allsky.open_store(store).isel(chip=slice(9)), before)
    assert cli("inspect", store, "--plot", tmp_path / "clusters.png")[0] == 0
    assert (tmp_path / "clusters.png").stat().st_size > 50_000


def test_the_real_scenes_clusters_part_day_from_night_and_warm_from_cold(tmp_path):
    prepare_abi(real_data("abi"), tmp_path / "store", allow_missing=["abi_c02"], clusters=8)
    chips = allsky.open_store(tmp_path / "store")
    kelvin = chips.chips.sel(channel="abi_c14").mean(("y", "x"))
    assert all(len(set(group.time.values)) == 1 for _, group in kelvin.groupby("cluster"))
    assert kelvin.groupby("cluster").std().mean() < kelvin.std() / 3
