"""Queries per second under a fixed prompt, against the paper's layout on timm's blocks."""

import torch

from allsky.bench.gfm_models import SHAPES, jobs, lower_precision_on, on_timm_blocks
from allsky.bench.inputs import sevir_store
from allsky.bench.race import Race, Result, compare, rate
from allsky.models.folder import new_model
from allsky.models.frames import FrameModel
from allsky.train.world import local_device


@torch.no_grad()
def run(race: Race) -> list[Result]:
    """Ours goes through `with_prompt`, in physical units. The baseline is the bare network."""
    device = local_device()
    on_gpu = device.type != "cpu"
    shape = SHAPES["gpu" if on_gpu else "cpu", race.size]
    ours, paper = (
        new_model(job.card).eval() for job in jobs(sevir_store(race.folder), shape, on_gpu)
    )
    assert isinstance(ours, FrameModel) and isinstance(paper, FrameModel)
    ours.to(device)
    on_timm_blocks(paper).to(device)
    query, given, wanted = (
        torch.rand(count, frames, shape.image_px, shape.image_px, device=device)
        for count, frames in ((shape.batch_size, 4), (1, 4), (1, 2))
    )
    with lower_precision_on(device):
        answers = {
            "ours": ours.with_prompt((given, wanted), task="vil-forecast"),
            "paper": paper.network(given, wanted),
        }
        contenders = {
            name: rate(lambda answer=answer: answer(query).cpu(), shape.batch_size)  # type: ignore[misc]
            for name, answer in answers.items()
        }
        rates = race.rates(contenders, rounds=9)
    return [compare("weathergfm-predict", rates["ours"], rates["paper"], "queries/s")]
