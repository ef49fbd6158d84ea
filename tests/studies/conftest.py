import pytest

from allsky.models.registered import NETWORKS
from allsky.recipes.presets import PRESETS
from sweeps import CHIPS, FRAMES


@pytest.fixture
def on_chips(chip_store, tmp_path):
    return CHIPS | {
        "data.store": str(chip_store),
        "run.storage": str(tmp_path),
        "run.name": tmp_path.name[:40],
    }


@pytest.fixture
def on_frames(event_store, tmp_path):
    return FRAMES | {"data.store": str(event_store), "run.storage": str(tmp_path)}


@pytest.fixture
def own_presets():
    yield
    for name in NETWORKS:
        del PRESETS[name]
    NETWORKS.clear()
