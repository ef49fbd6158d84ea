from dataclasses import replace

import pytest
import torch

from allsky import open_store
from allsky.errors import UserError
from allsky.models.card import read_card
from allsky.models.folder import load_model, load_weights, model_with, weightless_model
from allsky.objectives.augment import decode
from allsky.train.cost import Cost
from allsky.train.hardware import Memory
from allsky.train.initial import starting_model
from allsky.train.world import World
from finetuning import saved_parent, tuning_job
from labelled import labelled_store
from ranks import run_on_ranks
from support import CPU, assert_same_run, job_for, random_chips, run_plain

MODES = ("full", "frozen", "lora")
# A batch of 5 leaves padding on 2 ranks.
COMMON = {"train.batch_size": 5, "optimizer.layer_decay": 0.8, "objective.class_weights": "1,2,3"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return labelled_store(tmp_path_factory.mktemp("labels") / "labels.zarr", counts=(8, 3, 1))


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return saved_parent(tmp_path_factory.mktemp("parent") / "model", head="pyramid")


@pytest.fixture(scope="module")
def runs(store, parent, tmp_path_factory):
    jobs = {
        mode: tuning_job(
            store, tmp_path_factory.mktemp(mode), COMMON | {"model.tune": mode}, parent
        )
        for mode in MODES
    }
    return {mode: (job, run_plain(job)) for mode, job in jobs.items()}


def start_of(job):
    return starting_model(job.card, job.parent_folder, 0, job.optimizer.base_width)


def test_a_child_starts_with_its_parents_encoder_pyramid_and_scaling(runs, parent):
    job, theirs = runs["full"][0], load_weights(parent)
    ours = start_of(job).state_dict()
    assert job.card.scaling == read_card(parent).scaling
    assert job.card.architecture.depths == (1, 2, 1, 1)
    shared = ours.keys() & theirs.keys()
    assert all(ours[name].equal(theirs[name]) for name in shared)
    assert {n for n in theirs.keys() - shared if n.startswith("encoder.")} == {"encoder.mask_token"}
    assert "head.top.weight" in shared


def test_a_band_that_the_parent_lacks_starts_with_no_effect(store, tmp_path):
    parent = saved_parent(tmp_path / "parent", channels=("modis_31", "modis_2"))
    kernel = start_of(tuning_job(store, tmp_path / "run", parent=parent)).encoder.patch_embed.proj
    theirs = load_weights(parent)["encoder.patch_embed.proj.weight"]
    assert kernel.weight[:, [2, 0]].equal(theirs)
    assert not kernel.weight[:, 1].any()


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_changes_what_it_should_and_saves_a_plain_model(runs, parent, mode):
    job, (_, weights) = runs[mode]
    theirs = load_weights(parent)
    encoder = {name for name in weights if name.startswith("encoder.")}
    changed = {name for name in encoder if not weights[name].equal(theirs[name])}
    adapted = {
        name for name in encoder if name.endswith(("fc1.weight", "fc2.weight", "attn.proj.weight"))
    }
    assert changed == {"full": encoder, "frozen": set(), "lora": adapted}[mode]
    assert all(p.requires_grad for p in load_model(job.model_folder).parameters())


def test_merging_adapters_changes_no_prediction(runs):
    job = runs["lora"][0]
    adapted = model_with(job.card, job.checkpoints.latest().weights(weightless_model(job.card)), "")
    chips = random_chips(adapted)
    torch.testing.assert_close(load_model(job.model_folder).predict(chips), adapted.predict(chips))


@pytest.mark.parametrize("mode", [pytest.param("frozen", marks=pytest.mark.slow), "lora"])
def test_a_run_with_frozen_weights_resumes(runs, store, parent, tmp_path, mode):
    job = tuning_job(store, tmp_path, COMMON | {"model.tune": mode}, parent)
    replace(job, pause_at=3).run(World(CPU), lambda event: None)
    resumed = run_plain(replace(job, parent_folder=None))
    assert min(resumed[0]["loss"]) == 4
    assert_same_run(runs[mode][1], resumed, tolerance=0)


@pytest.mark.processes
def test_every_mode_trains_alike_under_zero_and_moves_between_stages(runs, store, parent, tmp_path):
    cases = [("full", 2), ("frozen", 1), ("frozen", 3), ("lora", 0), ("lora", 2), ("lora", 3)]

    def jobs(next_stage):
        keys = COMMON | {"cluster.workers": 2, "train.checkpoint_every": 3}
        return [
            tuning_job(
                store,
                tmp_path / f"{mode}{stage}",
                keys | {"model.tune": mode, "cluster.zero": (stage + next_stage) % 4},
                parent,
            )
            for mode, stage in cases
        ]

    paused = [replace(job, pause_at=3) for job in jobs(0)]
    histories = run_on_ranks([*paused, *jobs(1)], 2, tmp_path / "group")[len(cases) :]
    for (mode, _), job, history in zip(cases, paused, histories, strict=True):
        assert min(history["loss"]) == 4
        assert_same_run(runs[mode][1], (history, load_weights(job.model_folder)), tolerance=1e-4)


def test_layer_decay_slows_each_earlier_block_once_more(store, parent, tmp_path):
    def steps(decay):
        keys = {"optimizer.layer_decay": decay, "train.steps": 2, "optimizer.warmup_steps": 2}
        job = tuning_job(
            store, tmp_path / f"by-{decay}", keys | {"optimizer.weight_decay": 0}, parent
        )
        before, after = start_of(job).state_dict(), run_plain(job)[1]
        return {name: (after[name] - before[name]).norm().item() for name in after}

    # The last layers start at zero, so the first step moves only them.
    plain, decayed = steps(None), steps(0.5)
    later_blocks = {
        "encoder.patch_embed.proj.weight": 5,
        "encoder.layers.0.blocks.0.mlp.fc1.weight": 4,
        "encoder.layers.1.blocks.1.norm1.bias": 2,
        "encoder.layers.3.blocks.0.mlp.fc1.weight": 0,
        "head.sharp.weight": 0,
    }
    for name, blocks in later_blocks.items():
        assert decayed[name] / plain[name] == pytest.approx(0.5**blocks, rel=0.01)


def test_frozen_weights_need_no_gradients_or_moments(runs):
    def state_bytes(job):
        model = weightless_model(job.card)
        return Memory(model, torch.float32, job.cluster, 1, Cost(job).demand).state_bytes

    (job, (_, weights)), full = runs["frozen"], runs["full"][0]
    frozen = sum(t.numel() for name, t in weights.items() if name.startswith("encoder."))
    assert state_bytes(full) - state_bytes(job) == 12 * frozen


def test_a_model_of_the_same_labels_goes_on_with_its_decoder(runs, store, tmp_path):
    first = runs["lora"][0].model_folder
    model, again = load_model(first), start_of(tuning_job(store, tmp_path / "again", parent=first))
    assert again.predict(random_chips(model)).equal(model.predict(random_chips(model)))
    other = labelled_store(tmp_path / "values.zarr", classes=False, counts=(2, 1, 1))
    fresh = start_of(tuning_job(other, tmp_path / "other", parent=first))
    assert fresh.head.top.weight.equal(model.head.top.weight)
    assert not fresh.head.sharp.weight.any()


def test_labels_turn_with_their_chips_and_weigh_by_class(store, tmp_path):
    job = tuning_job(
        store, tmp_path, {"objective.class_weights": "balanced", "train.batch_size": 8}
    )
    (batch,) = job.feed.training(0, 0, 1)
    example = job.objective.example(batch, CPU, training=True)
    known = example.labels.isfinite()
    assert not example.chips.equal(decode(batch["chips"], CPU))
    from_chips = (example.chips[:, 0] / (100 / 3)).floor().clamp(max=2)
    assert (from_chips == example.labels)[known].float().mean() > 0.999
    assert not example.weights[~known].any()
    totals = [example.weights[example.labels == place].sum().item() for place in range(3)]
    assert totals == pytest.approx([known.sum().item() / 3] * 3, rel=1e-3)


def test_several_stores_keep_each_label_with_its_chip(store, tmp_path):
    second = labelled_store(tmp_path / "second.zarr", counts=(4, 1, 1), seed=1)
    job = tuning_job(f"{store},{second}", tmp_path / "run", {"train.batch_size": 12})
    example = job.objective.example(job.feed.training(0, 0, 1)[0], CPU, training=False)
    from_chips = (example.chips[:, 0] / (100 / 3)).floor().clamp(max=2)
    assert (from_chips == example.labels)[:, 8:].float().mean() > 0.999


def test_mistakes_are_named(store, chip_store, parent, tmp_path):
    values = labelled_store(tmp_path / "values.zarr", classes=False, counts=(2, 1, 1))
    for data, changes, message in [
        (chip_store, {}, "has no labels"),
        (store, {"model.tune": "frozen"}, "encoder of random weights"),
        (store, {"objective.class_weights": "1,2"}, "2 numbers for 3 classes"),
        (store, {"objective.class_weights": "even"}, "objective.class_weights"),
        (values, {"objective.class_weights": "balanced"}, "is for classes"),
        (f"{store},{values}", {}, "cannot be pooled"),
    ]:
        with pytest.raises(UserError, match=message):
            tuning_job(data, tmp_path / "run", changes)
    with pytest.raises(UserError, match="preset of the parent's kind"):
        tuning_job(store, tmp_path / "run", parent=parent, preset="clouds-fcn-paper")


def test_the_card_records_the_light_of_the_training_chips(chip_store, tmp_path):
    chips = open_store(chip_store)
    angles = chips.solar_zenith[(chips.split == "train").values].values
    assert job_for(chip_store, tmp_path).card.solar_zenith == (angles.min(), angles.max())
