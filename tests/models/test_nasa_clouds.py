"""NASA's cloud model, on a small checkpoint that the test writes in its layout."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import allsky
from allsky.api.evaluate import evaluate
from allsky.api.models import import_weights
from allsky.channels import ABI
from allsky.errors import UserError
from allsky.models.folder import weightless_model
from allsky.models.nasa import write_checkpoint
from allsky.recipes.presets import PRESETS
from allsky.sources.goes16 import PLANCK, SOLAR_IRRADIANCE
from allsky.store.record import Labels
from allsky.train.initial import starting_model
from finetuning import tuning_job
from labelled import labelled_store
from support import card_for, random_chips, random_model


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The file, the encoder in it, and its decoder as plain layers."""
    file = tmp_path_factory.mktemp("nasa") / "clouds.pt"
    pretrained = random_model(card_for(depths=(1, 1, 6, 1)))
    write_checkpoint(pretrained, file)
    state = {k: t for k, t in torch.load(file)["module"].items() if k.startswith("encoder.")}
    widths, decoder = (64, 64, 16, 8, 4, 2), nn.Sequential()
    for inputs, outputs in pairwise(widths):
        decoder.extend([nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1), nn.ReLU()])
    rest = nn.ModuleDict({"decoder": decoder, "final_layer": nn.Conv2d(2, 1, 3, padding=1)})
    for parameter in rest.parameters():
        nn.init.normal_(parameter, std=0.3)
    torch.save({"module": {f"model.{k}": t for k, t in (state | rest.state_dict()).items()}}, file)
    return file, pretrained.encoder, rest


@pytest.fixture(scope="module")
def imported(released):
    import_weights(released[0], released[0].with_name("clouds"))
    return released[0].with_name("clouds")


def kelvin(radiance, fk1, fk2, bc1, bc2):
    return (fk2 / np.log(fk1 / radiance + 1) - bc1) / bc2


@torch.no_grad()
def test_true_values_give_what_the_authors_calibration_gives_from_radiance(released, imported):
    model, (_, encoder, rest) = allsky.load(imported), released
    typical = [100, 60, 150, 10, 3, 0.5, 5, 8, 13, 45, 42, 85, 95, 85]
    noise = np.random.default_rng(0).uniform(0.5, 1.2, (14, 128, 128))
    true, theirs = [], []
    for name, radiance in zip(ABI, noise * np.reshape(typical, (14, 1, 1)), strict=True):
        if name in PLANCK:
            true.append(kelvin(radiance, *PLANCK[name]))
            theirs.append(kelvin(radiance, *PLANCK["abi_c12"]))
        else:
            true.append(100 * np.pi * radiance / SOLAR_IRRADIANCE[name])
            theirs.append(100 * np.pi * radiance * 0.99**2 / 2017)
    assert (model.card.scaling.offset[5], model.card.nasa_calibration) == (117.04327, True)
    scaled = (torch.tensor(np.float32(theirs))[None] - model.offset) / model.scale

    encoder.norm = nn.Identity()
    features = encoder(scaled)[-1].transpose(1, 2).reshape(1, 64, 4, 4)
    logits = rest["final_layer"](rest["decoder"](features))
    expected = nn.functional.interpolate(logits, (91, 40), mode="bilinear").sigmoid()
    assert expected.std() > 0.01
    found = model.predict(torch.tensor(np.float32(true))[None])
    torch.testing.assert_close(found[:, 1:], expected, atol=1e-4, rtol=0)


def test_it_is_scored_beside_a_baseline_and_fine_tunes_from_where_it_is(imported, tmp_path):
    store = labelled_store(tmp_path / "clouds.zarr", "curtain", counts=(2, 1, 2))
    evaluation = evaluate(imported, store)
    assert {score.method for score in evaluation.scores} == {"model", "climatology"}
    assert any("Split unverified" in note for note in evaluation.notes)

    keys = {"model.decoder_width": 2, "data.channels": None}
    job = tuning_job(store, tmp_path / "run", keys, imported, "clouds-giant-paper")
    model, child = allsky.load(imported), starting_model(job.card, imported, 0, None)
    chips = 2 * random_chips(model)
    assert child.predict(chips).equal(model.predict(chips))
    with pytest.raises(UserError, match="must take the same ones"):
        tuning_job(store, tmp_path / "run", parent=imported)


@pytest.mark.parametrize("key", ["final_layer.weight", "encoder.layers.2.blocks.5.norm3.bias"])
def test_a_missing_tensor_is_named(released, tmp_path, key):
    content = torch.load(released[0])
    del content["module"][f"model.{key}"]
    torch.save(content, tmp_path / "cut.pt")
    with pytest.raises(UserError, match=f"lacks {key}"):
        import_weights(tmp_path / "cut.pt", tmp_path / "model")


def test_the_paper_presets_have_the_authors_sizes():
    def counts(preset):
        changes = {"architecture": PRESETS[preset].model, "labels": Labels.cloud_curtains("")}
        model = weightless_model(card_for().model_copy(update=changes))
        parts = model.encoder, model.head.decoder
        return [sum(parameter.numel() for parameter in part.parameters()) for part in parts]

    unused = 512 + 2 * 4096  # the mask token and the final norm
    assert counts("clouds-giant-paper") == [2_595_048_416 - unused, 86_485_952]
    assert counts("clouds-fcn-paper")[0] == 6_276_928
