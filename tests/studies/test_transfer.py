from pathlib import Path

import pytest

from allsky.api.evaluate import evaluate
from allsky.api.sweep import sweep
from allsky.errors import UserError
from allsky.models.card import read_card
from allsky.studies.catalogue import load_study
from finetuning import saved_parent
from labelled import labelled_store


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transfer")
    return {
        "recipe": "labels-tiny",
        "data.store": str(labelled_store(folder / "labels.zarr", classes=False, counts=(4, 2, 1))),
        "study.parents": str(saved_parent(folder / "parent")),
        "study.labelled": "2",
        "study.seeds": "0",
        "train.steps": 2,
        "train.batch_size": 2,
        "cluster.workers": 0,
        "run.name": "transfer-test",
    }


@pytest.mark.processes
def test_a_parent_is_compared_with_its_own_encoder_from_scratch(keys):
    summary = sweep("transfer", keys | {"model.tune": "frozen"})
    tuned, scratch = summary["cells"]
    assert [(c["start"], c["distinct_samples"]) for c in (tuned, scratch)] == [
        ("test", 2),
        ("scratch", 2),
    ]
    cards = [read_card(Path(cell["model"])) for cell in (tuned, scratch)]
    assert cards[0].architecture == cards[1].architecture and cards[0].bands == cards[1].bands
    assert [card.origin[:17] for card in cards] == ["trained from test", "trained from scra"]
    assert [card.recipe["model"]["tune"] for card in cards] == ["frozen", "full"]
    direct = evaluate(tuned["model"], keys["data.store"], split="val").scores[0]
    assert tuned["model/rmse"] == pytest.approx(direct.value)
    assert f"test {direct.value:.4g}" in summary["findings"][0]


def test_each_distinct_encoder_gets_one_start_from_scratch(keys, tmp_path):
    others = [saved_parent(tmp_path / "like"), saved_parent(tmp_path / "wide", width=16)]
    parents = [keys["study.parents"], *map(str, others)]
    study = load_study("transfer", keys | {"study.parents": parents, "study.labelled": []})
    cells = study.study.cells(study.recipe)
    assert {cell.labels["labelled"] for cell in cells} == {1, 4}
    assert [(cell.labels["start"], bool(cell.parent)) for cell in cells[::2]] == [
        ("test", True),
        ("test (2)", True),
        ("test (3)", True),
        ("scratch like test", False),
        ("scratch like test (3)", False),
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"study.parents": []}, "Add study.parents"),
        ({"study.labelled": "5"}, "only 4 training chips"),
        ({"recipe": "svtoa-tiny"}, "such as labels-tiny"),
        ({"train.init_from": "x"}, "Change study.parents"),
    ],
)
def test_mistakes_are_named(keys, changes, message):
    with pytest.raises(UserError, match=message):
        sweep("transfer", keys | changes)
