"""Each archive holds synthetic stores, models and a checkpoint, as a release wrote them."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import allsky
from allsky.api.prepare import prepare_abi
from allsky.config import override
from allsky.models.folder import load_weights
from allsky.recipes.assemble import make_job, require_same_data
from allsky.recipes.state import RunFolder
from support import run_plain


@pytest.fixture(params=["version-1", "version-2"])
def frozen(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / request.param


@torch.no_grad()
def test_stores_and_models_give_what_they_gave(frozen):
    expected = np.load(frozen / "expected.npz")
    chips = allsky.open_store(frozen / "chips.zarr").chips.sel(channel=["abi_c14"])[:1]
    features = allsky.load(frozen / "svtoa" / "model").embed(torch.tensor(chips.values))
    np.testing.assert_allclose(features, expected["features"], atol=1e-4)
    query = torch.linspace(0, 200, 256).view(1, 1, 16, 16)
    prediction = allsky.load(frozen / "weathergfm").predict(query, task="vil-spatial-sr")
    np.testing.assert_allclose(prediction, expected["prediction"], atol=1e-2)
    assert np.nansum(allsky.open_store(frozen / "events.zarr").vil) == expected["vil_sum"]


def test_a_store_is_extended_and_a_run_resumes_on_it(frozen, abi_files):
    before = allsky.open_store(frozen / "chips.zarr").chips.values
    assert prepare_abi(abi_files / "day", frozen / "chips.zarr")["samples"] == 26
    np.testing.assert_array_equal(allsky.open_store(frozen / "chips.zarr").chips[:10], before)

    folder = RunFolder(frozen / "svtoa")
    expected = load_weights(shutil.move(folder.model, frozen / "finished"))
    state = folder.read_state()
    recipe = override(state.recipe, {"data.store": str(frozen / "chips.zarr")})
    state.require_same(recipe)
    require_same_data(state, recipe)
    history, weights = run_plain(make_job(recipe, state, folder))
    assert min(history["loss"]) == 3
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)
