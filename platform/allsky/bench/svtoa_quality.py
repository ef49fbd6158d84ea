"""Time to the paper's recipe's final masked L1, with the same encoder and as good a probe."""

from allsky.bench.quality import QualityRace, Scores, Side
from allsky.bench.race import Race, Result
from allsky.demo.stores import demo_store
from allsky.inference.probe import probe_rmse_kelvin
from allsky.inference.reconstruction import evaluate_reconstruction
from allsky.models.folder import load_model
from allsky.models.svtoa import SatVision
from allsky.recipes.presets import PRESETS
from allsky.store.feeds import ChipFeed
from allsky.store.record import Split
from allsky.train.job import Job

# The recipe was developed at the small size alone.
_ENCODERS = {
    "small": {"model.width": 32, "model.depths": [2, 2, 2, 2], "model.heads": [1, 2, 4, 8]},
    "large": {"model.width": 48, "model.depths": [2, 2, 6, 2], "model.heads": [2, 4, 8, 16]},
}
_SCORED_CHIPS = 256


def run(race: Race) -> list[Result]:
    store = race.store or demo_store("abi")

    def score(job: Job, split: Split) -> Scores:
        rows = evaluate_reconstruction(job.model_folder, store, split, _SCORED_CHIPS).scores
        (loss,) = (row.value for row in rows if (row.method, row.metric) == ("model", "masked_l1"))
        model = load_model(job.model_folder)
        assert isinstance(model, SatVision) and isinstance(job.feed, ChipFeed)
        return {"loss": loss, "probe": probe_rmse_kelvin(model, job.feed, split)}

    common = _ENCODERS[race.size] | {"train.batch_size": 8, "train.val_samples": 64}
    ours = Side("svtoa-tiny", common, PRESETS["svtoa-tiny"].optimizer.rate)
    paper = Side("svtoa-huge-paper", common | {"train.recompute": 1, "train.log_every": 10}, 6e-4)
    return QualityRace(race, "svtoa-quality", store, ours, paper, score).run()
