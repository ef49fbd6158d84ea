import argparse
import functools
import http.server
import os
import threading

import numpy as np
import pytest
import torch

import allsky
from allsky.api.models import export_weights, import_weights
from allsky.channels import ABI
from allsky.errors import UserError
from allsky.models.card import Scaling
from allsky.models.folder import save_model
from allsky.models.nasa import CHECKPOINT_FILE, write_checkpoint
from support import card_for, json_from, random_chips, random_model, real_data, run_command


@pytest.fixture
def checkpoint(tmp_path):
    write_checkpoint(random_model(card_for(depths=(2, 2, 6, 2))), tmp_path / CHECKPOINT_FILE)
    return tmp_path / CHECKPOINT_FILE


def test_a_real_checkpoint_gives_the_authors_outputs_and_exports_unchanged(tmp_path):
    folder = real_data("satvision-checkpoint")
    card = import_weights(folder / CHECKPOINT_FILE, tmp_path / "model")
    assert (card.architecture.width, card.architecture.depths) == (8, (2, 2, 6, 2))
    model, expected = allsky.load(tmp_path / "model"), np.load(folder / "expected.npz")
    scaled, mask = torch.tensor(expected["input_u8"] / 255).float(), torch.tensor(expected["mask"])
    with torch.no_grad():
        output = model.reconstruct(scaled * model.scale + model.offset, mask)
        features = model.encoder(scaled, mask)[-1].mT.view(1, -1, 4, 4)
    np.testing.assert_allclose(
        (output - model.offset) / model.scale, expected["reconstruction"], atol=1e-4
    )
    np.testing.assert_allclose(features, expected["features"], atol=1e-4)

    original = torch.load(folder / CHECKPOINT_FILE)["module"]
    exported = torch.load(export_weights(tmp_path / "model", tmp_path / "out.pt"))["module"]
    assert exported.keys() == original.keys()
    for key, tensor in original.items():
        torch.testing.assert_close(exported[key].to(tensor.dtype), tensor, atol=2e-7, rtol=0)


def test_export_folds_our_scaling_and_band_order_into_the_weights(tmp_path):
    scaling = Scaling(offset=np.linspace(10, 280, 14), scale=np.linspace(15, 40, 14))
    model = random_model(card_for(ABI[::-1]).model_copy(update={"scaling": scaling}))
    save_model(tmp_path / "ours", model.card, model.state_dict())
    import_weights(export_weights(tmp_path / "ours", tmp_path / "out.pt"), tmp_path / "theirs")
    theirs, x, mask = (
        allsky.load(tmp_path / "theirs"),
        random_chips(model),
        torch.rand(2, 16, 16) < 0.6,
    )
    torch.testing.assert_close(theirs.embed(x.flip(1)), model.embed(x), atol=1e-3, rtol=0)
    torch.testing.assert_close(
        theirs.reconstruct(x.flip(1), mask).flip(1), model.reconstruct(x, mask), atol=0.02, rtol=0
    )
    with pytest.raises(UserError, match="already exists"):
        export_weights(tmp_path / "ours", tmp_path / "out.pt")


@pytest.mark.parametrize(
    "key",
    [
        "encoder.layers.2.blocks.5.norm3.weight",
        "encoder.layers.1.blocks.0.attn.logit_scale",
        "encoder.patch_embed.proj.weight",
        "encoder.mask_token",
        "decoder.0.bias",
    ],
)
def test_a_missing_tensor_is_named(checkpoint, tmp_path, key):
    content = torch.load(checkpoint)
    del content["module"][key]
    torch.save(content, checkpoint)
    with pytest.raises(UserError, match=f"lacks {key}"):
        import_weights(checkpoint, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_an_extra_or_misshapen_tensor_is_named(checkpoint, tmp_path):
    content = torch.load(checkpoint)
    content["module"] |= {"stray": torch.zeros(1), "encoder.norm.bias": torch.zeros(3)}
    torch.save(content, checkpoint)
    with pytest.raises(UserError, match=r"unexpected tensors stray.*encoder.norm.bias \(3,\)"):
        import_weights(checkpoint, tmp_path / "model")


@pytest.mark.parametrize("length", [0, 10, 100_000])
def test_a_truncated_checkpoint_is_refused(checkpoint, tmp_path, length):
    checkpoint.write_bytes(checkpoint.read_bytes()[:length])
    with pytest.raises(UserError, match="truncated"):
        import_weights(checkpoint, tmp_path / "model")


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_pickled_objects_beside_the_weights_are_never_run(checkpoint, tmp_path):
    extras = {"args": argparse.Namespace(a=1), "call": Calls(np.save, str(tmp_path / "ran"), 1)}
    torch.save({"model": torch.load(checkpoint)["module"]} | extras, checkpoint)
    assert import_weights(checkpoint, tmp_path / "model").architecture.depths == (2, 2, 6, 2)

    torch.save({"module": {}, "call": Calls(os.mkdir, str(tmp_path / "ran"))}, checkpoint)
    with pytest.raises(UserError, match="without running code"):
        import_weights(checkpoint, tmp_path / "other")
    assert not list(tmp_path.glob("ran*"))


class Hub(http.server.SimpleHTTPRequestHandler):
    """Serves files as Hugging Face's `resolve` addresses do."""

    def end_headers(self):
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", '"1"')
        super().end_headers()


@pytest.mark.processes
def test_a_repository_name_is_downloaded(checkpoint, tmp_path):
    served = tmp_path / "hub" / "owner" / "satvision" / "resolve" / "main"
    served.mkdir(parents=True)
    checkpoint.rename(served / CHECKPOINT_FILE)
    handler = functools.partial(Hub, directory=tmp_path / "hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        found = run_command(
            "import-weights", "owner/satvision", "--out", tmp_path / "m", "--json", env=env
        )
        absent = run_command("import-weights", "owner/other", "--out", tmp_path / "n", env=env)
        server.shutdown()
    assert json_from(found)["architecture"]["depths"] == [2, 2, 6, 2]
    assert absent.returncode == 2
    assert "owner/other is no file here" in absent.stderr


def test_a_pyramid_model_exports_equal_features_and_a_decoder_of_its_cell_means(tmp_path):
    card = card_for(head="pyramid", init="open")
    card = card.model_copy(update={"scaling": Scaling(offset=range(200, 214), scale=range(5, 19))})
    model = random_model(card)
    save_model(tmp_path / "ours", card, model.state_dict())
    import_weights(export_weights(tmp_path / "ours", tmp_path / "theirs.pt"), tmp_path / "back")
    back, x, mask = allsky.load(tmp_path / "back"), random_chips(model), torch.rand(2, 16, 16) < 0.6
    torch.testing.assert_close(back.embed(x), model.embed(x), atol=1e-3, rtol=0)
    _, means = model.predict_cells(x, mask, torch.zeros(16, 1, dtype=torch.long))
    torch.testing.assert_close(back.reconstruct(x, mask)[..., ::8, ::8], means, atol=0.02, rtol=0)
