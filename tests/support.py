"""Helpers that tests share. All generated data is synthetic."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import allsky
from allsky.channels import ABI, bands_of, channel
from allsky.models.card import ModelCard, Scaling
from allsky.models.folder import load_weights, new_model
from allsky.models.sizes import SwinSize
from allsky.recipes.assemble import make_job, plan_run
from allsky.recipes.presets import load_recipe
from allsky.recipes.state import RunFolder
from allsky.train.events import Measured
from allsky.train.world import World

REPOSITORY = Path(__file__).parents[1]
CPU = torch.device("cpu")
MICRO = {
    "model.width": 8,
    "model.depths": [2, 2, 2, 1],
    "model.heads": [1, 2, 2, 4],
    "train.batch_size": 4,
    "train.steps": 6,
    "train.val_samples": 5,
    "cluster.device": "cpu",
}


_MICRO_FRAMES = {
    "model.image_px": 16,
    "model.width": 16,
    "objective.saved_prompts": 3,
    "train.batch_size": 6,
    "train.steps": 8,
    "train.val_samples": 16,
    "optimizer.rate": 1e-3,
}
_MICRO_VIT = _MICRO_FRAMES | {"model.patch_px": 4, "model.depth": 2, "model.heads": 2}
MICRO_GFM = {
    "weathergfm-tiny": _MICRO_VIT,
    "weathergfm-base-paper": _MICRO_VIT
    | {"model.decoder_width": 8, "model.decoder_depth": 1, "model.decoder_heads": 2},
    "weathergfm-vit-paper": _MICRO_VIT | {"model.mlp_width": 32},
    "weathergfm-unet-paper": _MICRO_FRAMES | {"model.multipliers": [1, 2], "model.blocks": 1},
}


def gfm_job(store, folder, preset="weathergfm-tiny", changes=None):
    return job_for(store, folder, changes, preset, MICRO_GFM[preset])


def real_data(name):
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real data {name} is not beside this checkout")
    return path


def card_for(channels=ABI, **size):
    architecture = {"width": 8, "depths": (2, 2, 2, 2), "heads": (1, 2, 4, 8)} | size
    return ModelCard(
        name="test",
        architecture=SwinSize(**architecture),
        channels=channels,
        units=[channel(name).unit for name in channels],
        scaling=Scaling.released(bands_of(channels)),
        origin="made by a test",
    )


def random_model(card):
    """With every weight disturbed, since fresh blocks are the identity and would hide faults."""
    torch.manual_seed(0)
    model = new_model(card).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def random_chips(model, count=2):
    noise = torch.rand(count, len(model.scale), 128, 128, generator=torch.manual_seed(1))
    return model.offset + model.scale * noise


def job_for(store, folder, changes=None, preset="svtoa-tiny", base=MICRO):
    defaults = {"run.name": "test", "cluster.workers": 0, "data.store": str(store)}
    recipe = load_recipe(preset, base | defaults | (changes or {}))
    return make_job(recipe, plan_run(recipe, None), RunFolder(folder))


class History(dict):
    """A reporter that keeps each metric by step."""

    def __call__(self, event):
        if isinstance(event, Measured):
            for step, metrics in event.by_step.items():
                for name, value in metrics.items():
                    self.setdefault(name, {})[step] = value


def run_plain(job, device=CPU):
    history = History()
    job.run(World(device), history)
    return history, load_weights(job.model_folder)


def assert_same_run(first, second, tolerance=1e-5):
    """Each is a history and final weights. The second may have begun later."""
    for name in ("loss", "val_loss"):
        steps = first[0][name].keys() & second[0][name].keys()
        assert max(first[0][name]) in steps
        expected, found = ({step: run[0][name][step] for step in steps} for run in (first, second))
        assert found == pytest.approx(expected, abs=tolerance)
    torch.testing.assert_close(second[1], first[1], atol=tolerance, rtol=0)


def run_command(*arguments, env=None, timeout=300):
    """`allsky` in a process of its own."""
    command = [sys.executable, "-m", "allsky", *map(str, arguments)]
    variables = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=variables, timeout=timeout)


def json_from(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def assignments(store, changes):
    return [f"{key}={value}" for key, value in (MICRO | {"data.store": store} | changes).items()]


def registered(name):
    """The history and the weights of the one version under this name."""
    from allsky.tracking.client import connect

    (version,) = connect()[0].search_model_versions(f"name = '{name}'")
    return tracked_history(version.run_id), allsky.load(f"models:/{name}/latest").state_dict()


def tracked_history(run_id):
    from allsky.tracking.client import connect

    client, _ = connect()
    history = {}
    for name in client.get_run(run_id).data.metrics:
        points = client.get_metric_history(run_id, name)
        history[name] = {point.step: point.value for point in points}
        assert len(history[name]) == len(points), f"{name} has a step twice"
    return history
