"""The recipe: one typed, frozen description of a run."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from allsky.config import Settings
from allsky.models.card import ScalingMethod
from allsky.models.sizes import SwinSize
from allsky.objectives.settings import MaskedImageSettings
from allsky.train.settings import ClusterSettings, OptimizerSettings, TrainSettings

DEMO_ABI = "demo:abi"


def _split_commas(names: object) -> object:
    return names.split(",") if isinstance(names, str) else names


def _tidy_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip().lower() for name in names))


Names = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(_split_commas),
    AfterValidator(_tidy_names),
]


class DataSettings(Settings):
    """What to train on."""

    store: str | None = Field(None, min_length=1)
    """A store made by `allsky prepare`. `demo:abi` is synthetic data, generated on first use."""
    channels: Names | None = None
    """The model's bands, in order. By default the parent model's, or else all of the store's."""
    scaling: ScalingMethod = "standard"
    """Fitted to training data: mean and deviation, or the paper's minimum and maximum."""


class RunSettings(Settings):
    """What the run is called, and where it is kept."""

    name: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)
    """Also the registered model's name. The same name again resumes. By default, a new one."""
    storage: str | None = Field(None, min_length=1)
    """The folder for runs' checkpoints and models; by default `runs` under `ALLSKY_HOME`."""


class Recipe(Settings):
    """Everything about a run. A preset is a recipe with a name."""

    preset: str
    data: DataSettings = DataSettings()
    model: SwinSize
    objective: MaskedImageSettings
    optimizer: OptimizerSettings = OptimizerSettings()
    train: TrainSettings
    run: RunSettings = RunSettings()
    cluster: ClusterSettings = ClusterSettings()
