import numpy as np
import pytest
import webdataset

import allsky
from allsky.api.prepare import prepare_chips
from allsky.bench.inputs import noise_chips
from allsky.channels import MODIS
from allsky.errors import UserError

CHIPS = next(noise_chips(10))
CHANNELS_LAST = CHIPS.transpose(0, 2, 3, 1)


def write_tar(path, chips):
    with webdataset.TarWriter(str(path)) as tar:
        for number, chip in enumerate(chips):
            tar.write({"__key__": f"chip{number}", "input.npy": chip, "output.npy": chip[:1]})
    return path


@pytest.mark.parametrize("form", ["stack", "channels first", "float64", "tar", "tar.gz"])
def test_each_form_gives_the_same_chips(tmp_path, form):
    if form.startswith("tar"):
        write_tar(tmp_path / f"shard.{form}", CHANNELS_LAST)
    else:
        forms = {"channels first": CHIPS, "float64": CHANNELS_LAST.astype(np.float64)}
        np.save(tmp_path / "chips.npy", forms.get(form, CHANNELS_LAST))
    result = prepare_chips(tmp_path, tmp_path / "store")
    store = allsky.open_store(tmp_path / "store")
    np.testing.assert_allclose(store.chips, CHIPS, atol=0.0041)
    assert tuple(store.channel.values) == MODIS
    assert store.time.isnull().all()
    assert result["splits"] == {"train": 8, "val": 1, "test": 1}
    assert "unverified" in result["split_by"][0]


def test_gaps_stay_missing_and_copies_count_once(tmp_path):
    chip = CHANNELS_LAST[0].copy()
    chip[0, :3, 0] = np.nan, -999, np.inf
    for name in ("a.npy", "copy.npy"):
        np.save(tmp_path / name, chip)
    assert prepare_chips(tmp_path, tmp_path / "store", split="test")["splits"]["test"] == 1
    assert allsky.open_store(tmp_path / "store").chips.isnull().sum() == 3


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (CHANNELS_LAST[..., :7], "all 14 bands"),
        (CHANNELS_LAST / 400, "not kelvin"),
        (np.array([{"a": 1}]), "something other than numbers"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "chips.npy", array)
    with pytest.raises(UserError, match=message):
        prepare_chips(tmp_path / "chips.npy", tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_tar_cut_anywhere_is_refused(tmp_path):
    import tarfile

    tar = write_tar(tmp_path / "shard.tar", CHANNELS_LAST[:3])
    with tarfile.open(tar) as archive:
        between_members = archive.getmembers()[2].offset
    whole = tar.read_bytes()
    for length in (0, 100, between_members, between_members + 100, len(whole) // 2):
        tar.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"shard\.tar cannot be read"):
            prepare_chips(tar, tmp_path / "store")


def test_modis_chips_do_not_join_an_abi_store(tmp_path, chip_store):
    np.save(tmp_path / "chips.npy", CHANNELS_LAST)
    with pytest.raises(UserError, match="holds chips of abi_c02"):
        prepare_chips(tmp_path, chip_store)
