"""The two WeatherGFM layouts at equal size, on SYNTHETIC events, for the step and predict races."""

from dataclasses import dataclass
from pathlib import Path

import torch
from timm.models.vision_transformer import Block
from torch import nn

from allsky.bench.inputs import bare_job
from allsky.models.folder import weightless_model
from allsky.models.transformer import TransformerBlock
from allsky.train.job import Job


@dataclass(frozen=True)
class Shape:
    """The paper's layout, and the depth at which ours has as many parameters."""

    image_px: int
    patch_px: int
    width: int
    heads: int
    depth: int
    decoder: tuple[int, int, int]
    our_depth: int
    batch_size: int


SHAPES = {
    ("cpu", "small"): Shape(64, 8, 192, 6, 6, (128, 4, 4), 8, batch_size=16),
    ("cpu", "large"): Shape(256, 16, 384, 6, 6, (256, 3, 8), 7, batch_size=8),
    ("gpu", "small"): Shape(256, 16, 768, 12, 12, (512, 8, 16), 15, batch_size=64),
    ("gpu", "large"): Shape(256, 16, 1024, 16, 24, (512, 8, 16), 26, batch_size=64),
}


def jobs(store: Path, shape: Shape, on_gpu: bool) -> tuple[Job, Job]:
    """Ours and the paper's, on a forecast and a translation, with a prompt for each per step."""
    common = {
        f"model.{name}": getattr(shape, name) for name in ("image_px", "patch_px", "width", "heads")
    }
    common |= {"objective.tasks": "vil-forecast,ir-to-vil", "objective.tasks_per_step": 2}
    common |= {"train.batch_size": shape.batch_size, "optimizer.name": "adamw"}
    decoder = dict(zip(("width", "depth", "heads"), shape.decoder, strict=True))
    ours = {"model.depth": shape.our_depth, "train.compile": on_gpu}
    # The released masking alone, with no batch wholly hidden.
    paper = {f"model.decoder_{name}": value for name, value in decoder.items()}
    paper |= {"model.depth": shape.depth, "objective.full_mask_share": 0}
    return (
        bare_job("weathergfm-base", store, common | ours),
        bare_job("weathergfm-base-paper", store, common | paper),
    )


def parameter_counts(*pair: Job) -> list[int]:
    return [sum(p.numel() for p in weightless_model(job.card).parameters()) for job in pair]


def on_timm_blocks(model: nn.Module) -> nn.Module:
    """The same model, with the same weights in timm's blocks in place of ours."""
    for stack in (module for module in model.children() if isinstance(module, nn.Sequential)):
        for place, block in enumerate(stack):
            if isinstance(block, TransformerBlock):
                theirs = Block(block.norm1.normalized_shape[0], block.heads, qkv_bias=True)
                theirs.load_state_dict(block.state_dict())
                stack[place] = theirs
    return model


def lower_precision_on(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu")
