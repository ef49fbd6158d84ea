"""Finding and loading models, and moving weights to and from NASA's layout."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from allsky.api.progress import log
from allsky.errors import UserError
from allsky.files import absolute, local_copy, location, require_absent, staged
from allsky.models.card import ModelCard, read_card

if TYPE_CHECKING:
    from allsky.models.folder import Model

_REPOSITORY = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")


def model_folder(model: str | os.PathLike[str]) -> Path:
    """The folder behind a path or a `models:/` URI. Only a URI needs MLflow."""
    if str(model).startswith("models:"):
        from allsky.tracking.registry import fetch

        folder = fetch(str(model))
    else:
        folder = local_copy(location(model))
    read_card(folder)
    return folder


def load(model: str | os.PathLike[str]) -> "Model":
    """A model in eval mode, on the CPU, from a folder or a URI such as `models:/NAME/latest`."""
    folder = model_folder(model)
    from allsky.models.folder import load_model

    return load_model(folder)


def import_weights(source: str | os.PathLike[str], out: str | os.PathLike[str]) -> ModelCard:
    """Make a model folder from a NASA checkpoint: a file, its folder, or a Hugging Face name."""
    folder = location(out)
    require_absent(folder)
    from allsky.models.folder import save_model
    from allsky.models.nasa import CHECKPOINT_FILE, read_checkpoint

    card, weights = read_checkpoint(_checkpoint_file(str(source), CHECKPOINT_FILE), folder.name)
    save_model(folder, card, weights)
    return card


def _checkpoint_file(source: str, name: str) -> Path:
    path = absolute(source)
    file = path / name if path.is_dir() else path
    if file.is_file():
        return file
    if path.is_dir() or path.suffix in (".pt", ".pth") or not _REPOSITORY.fullmatch(source):
        raise UserError(f"{file} does not exist. Give a checkpoint, or a Hugging Face OWNER/NAME.")

    from huggingface_hub import hf_hub_download

    log.info("Fetching %s from the Hugging Face repository %s.", name, source)
    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # its HTTP client's errors have no common base
        raise UserError(
            f"{source} is no file here, and Hugging Face gave no {name} under that name. Check the "
            f"name and the network, or download the file yourself. ({str(error).splitlines()[0]})"
        ) from None


def export_weights(model: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Write a model as a checkpoint that NASA's code loads and feeds with its own scaling."""
    file = absolute(out)
    if file.is_dir():
        raise UserError(f"{file} is a folder. Name the file to write.")
    require_absent(file)
    loaded = load(model)
    from allsky.models.nasa import write_checkpoint
    from allsky.models.svtoa import SatVision

    if not isinstance(loaded, SatVision):
        raise UserError(f"NASA's layout is for SatVision models, and {model} is not one.")

    with staged(file) as draft:
        write_checkpoint(loaded, draft)
    return file
