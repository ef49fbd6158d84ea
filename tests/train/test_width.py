import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from allsky.errors import UserError
from allsky.models.folder import load_weights, weightless_model
from allsky.models.svtoa import CellHead
from allsky.train.optimizer import Optimizer
from allsky.train.optimizer_settings import OptimizerSettings
from allsky.train.width import weight_growth
from allsky.train.world import World
from ranks import run_on_ranks
from support import CPU, History, assert_same_run, card_for, gfm_job, job_for, run_plain

# The preset, a width, and a much larger one.
FAMILIES = {
    "swin": ("svtoa-tiny", 8, 64),
    "in-context": ("weathergfm-tiny", 16, 256),
    "single-task": ("weathergfm-vit-paper", 16, 256),
}


@pytest.fixture
def make_job(chip_store, event_store, tmp_path_factory):
    def make(preset, changes):
        folder = tmp_path_factory.mktemp("run")
        if preset.startswith("svtoa"):
            return job_for(chip_store, folder, changes, preset)
        return gfm_job(event_store, folder, preset, changes)

    return make


def output_changes(job, steps=3):
    """By layer: the RMS of what a few steps change in its output, on one batch."""
    loop, _ = job.start(World(CPU), History())
    example = job.objective.example(job.feed.training(0, 0, 1)[0], CPU, training=False)
    outputs = {}
    for name, layer in loop.engine.module.model.named_modules():
        if isinstance(layer, nn.Linear | CellHead) and "position_bias" not in name:
            layer.register_forward_hook(lambda _, __, y, name=name: outputs.update({name: y}))

    @torch.no_grad()
    def look():
        loop.engine.call(job.objective.loss_sum, example)
        return dict(outputs)

    before = look()
    for step in range(steps):
        loop.step(job.feed.training(step, 0, 1), step)
    return {name: (y - before[name]).square().mean().sqrt().item() for name, y in look().items()}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("family", FAMILIES)
def test_coordinates_move_as_far_at_any_width_and_only_with_a_base_width(
    make_job, family, optimizer
):
    preset, narrow, wide = FAMILIES[family]

    def changes_at(width, base_width):
        options = {
            "model.width": width,
            "optimizer.base_width": base_width,
            "optimizer.name": optimizer,
            "optimizer.rate": 1e-3,
            "optimizer.warmup_steps": 0,
            "train.batch_size": 2,
        }
        if family == "swin":
            options["model.depths"] = [1, 1, 1, 1]
        return output_changes(make_job(preset, options))

    base = changes_at(narrow, narrow)
    ratios, unadapted = (
        {name: change / base[name] for name, change in changes_at(wide, base_width).items()}
        for base_width in (narrow, None)
    )
    assert max(ratios.values()) < 2.5
    assert max(unadapted.values()) > 5
    assert min(ratio for name, ratio in ratios.items() if "attn" in name) > 0.4
    # A readout's first changes come mostly through its initial weights, and fade as √width.
    assert min(ratios.values()) > 0.75 * (narrow / wide) ** 0.5


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("family", ["swin", "in-context"])
def test_at_the_base_width_nothing_changes(make_job, family, optimizer):
    preset, width, _ = FAMILIES[family]
    common = {"model.width": width, "optimizer.name": optimizer, "train.steps": 2}
    runs = [
        run_plain(make_job(preset, common | {"optimizer.base_width": b})) for b in (None, width)
    ]
    assert_same_run(*runs, tolerance=0)


@settings(max_examples=10)
@given(st.integers(1, 64), st.integers(1, 512), st.sampled_from(["adamw", "muon"]))
def test_rates_follow_the_width_and_the_decay_per_step_does_not(eighths, base_width, name):
    card, multiple = card_for(width=8 * eighths, depths=(1, 1, 1, 1)), 8 * eighths / base_width
    model, growth = weightless_model(card), weight_growth(card, base_width)
    optimizer = Optimizer(model, OptimizerSettings(name=name), World(CPU), torch.float32, 1, growth)
    group_of = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    for key, parameter in model.named_parameters():
        group, expected = group_of[id(parameter)], 1
        if group["weight_decay"]:
            assert group["weight_decay"] * group["rate_factor"] == pytest.approx(0.05)
            if "embed" not in key:
                expected = multiple ** (-0.5 if name == "muon" and key != "head.weight" else -1)
        assert group["rate_factor"] == pytest.approx(expected), key


def test_a_base_width_that_the_architecture_cannot_have_is_refused(make_job):
    job = make_job("weathergfm-unet-paper", {"optimizer.base_width": 12})
    with pytest.raises(UserError, match="cannot be built at a width of 12"):
        run_plain(job)


@pytest.mark.processes
def test_two_ranks_equal_one_plain_process(make_job, tmp_path):
    def jobs(cluster):
        common = {"optimizer.rate": 1e-3, "optimizer.base_width": 3, "optimizer.weight_decay": 1}
        return [
            make_job(preset, common | {"optimizer.name": name} | cluster)
            for preset in ("svtoa-tiny", "weathergfm-tiny")
            for name in ("adamw", "muon")
        ]

    shared = [job for zero in (2, 3) for job in jobs({"cluster.workers": 2, "cluster.zero": zero})]
    histories, references = run_on_ranks(shared, 2, tmp_path), [run_plain(job) for job in jobs({})]
    for reference, job, history in zip(2 * references, shared, histories, strict=True):
        assert_same_run(reference, (history, load_weights(job.model_folder)))
