"""Small untrained models, and reading what `predict` writes."""

import json

import numpy as np
import xarray as xr

from allsky.api.predict import predict
from allsky.inference.predict.product import Quality
from allsky.models.card import LabelFit
from allsky.models.folder import save_model
from allsky.models.sizes import TunedSize
from support import card_for, random_model

SIZE = {"width": 8, "depths": (1, 1, 1, 1), "heads": (1, 1, 1, 1)}


def saved_model(folder, channels=None, labels=None, decoder="pyramid", **changes):
    card = card_for(*([channels] if channels else []), **SIZE)
    if labels:
        changes |= {
            "architecture": TunedSize(**SIZE, decoder=decoder, decoder_width=2),
            "labels": labels,
            "label_fit": LabelFit(offset=5, scale=2, climatology=[[5]]),
        }
    card = card.model_copy(update=changes)
    save_model(folder, card, dict(random_model(card).named_parameters()))
    return folder


def predicted(model, inputs, out, **options):
    result = predict(model, inputs, out, **options)
    json.dumps(result)
    return xr.load_dataset(out).assign_attrs(result=result)


def flagged(dataset, flag: Quality):
    return (dataset.quality.values & np.uint8(flag)) > 0


def refused(cli, folder, *arguments):
    """The message of a command that exits 2 and leaves no file."""
    status, _, message = cli("predict", *arguments, "--out", folder / "refused.nc")
    assert status == 2, message
    assert not list(folder.glob("*refused.nc"))
    return message
