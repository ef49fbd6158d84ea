import json
import pickle
import shutil
from collections import Counter
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import allsky
from allsky.api.prepare import prepare_abi
from allsky.demo.abi import write_scan
from allsky.errors import UserError
from allsky.locks import exclusive
from allsky.store import splits
from allsky.store.arrays import StoreReader
from allsky.store.packing import pack, unpack
from allsky.store.record import SPLITS, Footprint, read_record
from allsky.store.writer import writing
from support import job_for


@given(arrays(np.float32, 20, elements=st.floats(-20, 500, width=32) | st.just(np.nan)))
def test_packing_keeps_values_to_half_a_step_and_gaps_as_gaps(values):
    np.testing.assert_allclose(unpack(pack(values)), values, atol=0.0041)


def test_the_fast_reader_agrees_with_xarray(chip_store):
    store, counts = allsky.open_store(chip_store), read_record(chip_store).counts
    reader = StoreReader(chip_store)
    for split in SPLITS:
        rows = reader.rows(split, np.arange(counts[split])[::-1])
        assert rows[::-1].tolist() == np.flatnonzero(store.split == split).tolist()
        np.testing.assert_allclose(unpack(reader.read("chips", rows)), store.chips[rows], atol=1e-4)
        np.testing.assert_array_equal(reader.read("time", rows), store.time[rows])
        reader = pickle.loads(pickle.dumps(reader))


def test_a_subset_can_be_saved_as_netcdf(chip_store, tmp_path):
    allsky.open_store(chip_store).isel(chip=[0]).to_netcdf(tmp_path / "one.nc")
    assert (tmp_path / "one.nc").stat().st_size > 14 * 128 * 128 * 2


@pytest.mark.parametrize("damage", ["lost", "cut"])
def test_a_damaged_shard_is_an_error_and_not_missing_pixels(chip_store, tmp_path, damage):
    store = shutil.copytree(chip_store, tmp_path / "store")
    shard = next((store / "chips").glob("c.*"))
    shard.unlink() if damage == "lost" else shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match="is damaged"):
        StoreReader(store).read("chips", np.array([0]))


def test_a_later_format_is_refused(chip_store, tmp_path):
    store = shutil.copytree(chip_store, tmp_path / "store")
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["allsky"] = json.dumps({"format_version": 99})
    (store / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(UserError, match="Upgrade allsky"):
        allsky.open_store(store)


def test_a_second_writer_is_refused(chip_store):
    record = read_record(chip_store)
    with (
        exclusive(chip_store / ".lock", "it"),
        pytest.raises(UserError, match="Another process"),
        writing(chip_store, record),
    ):
        pass


@given(st.integers(0, 80), st.integers(0, 80))
def test_any_small_sector_has_every_split(row, column):
    rows, columns = np.mgrid[row : row + 3, column : column + 4]
    assert set(splits.by_ground(rows, columns).ravel()) == {0, 1, 2}


def test_overlap_needs_the_same_day_and_place_even_across_the_date_line():
    box = Footprint(
        start="2020-01-01T06:00", end="2020-01-01T07:00", south=10, north=20, west=170, east=179.5
    )
    chips = {
        "time": np.array(
            ["2020-01-01T23", "2020-01-02", "2020-01-01", "2020-01-01", "NaT"], "M8[s]"
        ),
        "lat": np.array([15, 15, 40, 15, np.nan]),
        "lon": np.array([175, 175, 175, -179.9, np.nan]),
        "grid": np.zeros(5, int),
        "block_row": np.zeros(5, int),
        "block_column": np.zeros(5, int),
    }
    assert splits.overlaps(chips, [box]).tolist() == [True, False, False, True, False]


def test_a_feed_of_two_stores_visits_both_and_fewer_samples_lie_within_more(
    chip_store, abi_files, tmp_path
):
    prepare_abi(abi_files / "day", tmp_path / "leaky", split="train")
    with pytest.raises(UserError, match="would train on what the other validates"):
        job_for(chip_store, tmp_path, {"data.store": [str(chip_store), str(tmp_path / "leaky")]})
    write_scan(tmp_path / "later", datetime(2020, 7, 1, 20), seed=0, size_px=512)
    prepare_abi(tmp_path / "later", tmp_path / "other", split="train")
    stores = [str(chip_store), str(tmp_path / "other")]

    def epoch(samples):
        changes = {"data.store": stores, "data.samples": samples, "train.batch_size": 1}
        feed = job_for(chip_store, tmp_path, changes).feed
        batches = (feed.training(step, 0, 1)[0] for step in range(feed.training_samples))
        return Counter(batch["chips"].tobytes() for batch in batches)

    whole = epoch(None)
    assert whole.total() == read_record(chip_store).counts["train"] + 16
    assert max(whole.values()) == 2  # the later scan has the first one's pixels
    assert epoch(5) < epoch(20) < whole
    with pytest.raises(UserError, match="only 42 training"):
        epoch(43)
