"""Query samples per second in training, against the paper's layout on timm's blocks."""

import torch

from allsky.bench.gfm_models import (
    SHAPES,
    jobs,
    lower_precision_on,
    on_timm_blocks,
    parameter_counts,
)
from allsky.bench.inputs import sevir_store
from allsky.bench.race import Race, Result, compare, rate
from allsky.models.folder import new_model
from allsky.train.world import World, local_device


def run(race: Race) -> list[Result]:
    """Our step includes decoding and resizing. The baseline is handed finished tensors."""
    device = local_device()
    on_gpu = device.type != "cpu"
    shape = SHAPES["gpu" if on_gpu else "cpu", race.size]
    ours, paper = jobs(sevir_store(race.folder), shape, on_gpu)
    loop, _ = ours.start(World(device), lambda _: None)
    batches = ours.feed.training(0, 0, 1)

    model = on_timm_blocks(new_model(paper.card)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, betas=(0.9, 0.95))
    examples = [
        paper.objective.example(b, device, training=True) for b in paper.feed.training(0, 0, 1)
    ]

    def paper_step() -> float:
        for example in examples:
            with lower_precision_on(device):
                loss = paper.objective.loss_sum(model, example) / example.count
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # waits for the device, as reading our norm does

    rates = race.rates(
        {
            "ours": rate(lambda: float(loop.step(batches, 0)[1]), shape.batch_size),
            "paper": rate(paper_step, shape.batch_size),
        },
        rounds=7,
    )
    our_count, their_count = parameter_counts(ours, paper)
    return [
        compare("weathergfm-step", rates["ours"], rates["paper"], "samples/s"),
        Result("parameters", our_count, their_count, "count", our_count / their_count),
    ]
