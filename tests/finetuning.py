"""What the tests of fine-tuning share."""

from allsky.models.folder import save_model
from allsky.recipes.assemble import make_job, plan_run
from allsky.recipes.presets import load_recipe
from allsky.recipes.state import RunFolder
from support import MICRO, card_for, random_model

BANDS = ("abi_c03", "abi_c07", "abi_c14")
SMALL = MICRO | {"model.depths": [1, 1, 1, 1], "data.channels": BANDS}
SMALL_FCN = {key: value for key, value in SMALL.items() if not key.startswith("model.")} | {
    "model.width": 2,
    "model.decoder_width": 2,
}


def saved_parent(folder, channels=BANDS, **size):
    """A SatVision model with random weights, and NASA's scaling."""
    card = card_for(channels, depths=(1, 2, 1, 1), heads=(1, 2, 2, 4), **size)
    save_model(folder, card, dict(random_model(card).named_parameters()))
    return folder


def tuning_job(store, folder, changes=None, parent=None, preset="labels-tiny"):
    keys = {"run.name": folder.name, "cluster.workers": 0, "data.store": str(store)}
    keys |= {"train.init_from": parent and str(parent)}
    recipe = load_recipe(preset, (SMALL_FCN if "fcn" in preset else SMALL) | keys | (changes or {}))
    return make_job(recipe, plan_run(recipe, parent), RunFolder(folder))
