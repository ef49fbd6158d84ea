"""Chips per second in a training step, against timm's SwinV2 of the same size."""

from collections.abc import Callable

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from allsky.bench.inputs import PLAIN_RECIPE, bare_job, noise_store
from allsky.bench.race import Race, Result, compare, rate
from allsky.models.sizes import SwinSize
from allsky.train.world import World, local_device

_H100_FLOP_PER_S = 989e12
# By device and size: the preset, the batch, and the steps in a round.
_SHAPES = {
    ("cpu", "small"): ("svtoa-small", 8, 2),
    ("cpu", "large"): ("svtoa-base", 16, 1),
    ("gpu", "small"): ("svtoa-small", 128, 10),
    ("gpu", "large"): ("svtoa-huge-paper", 128, 5),
}


class TimmSimMim(nn.Module):
    """The paper's model from timm's parts. It lacks norm3, which is slightly in its favour."""

    def __init__(self, size: SwinSize, channels: int = 14) -> None:
        super().__init__()
        self.swin = timm.models.SwinTransformerV2(
            img_size=128,
            in_chans=channels,
            num_classes=0,
            embed_dim=size.width,
            depths=size.depths,
            num_heads=size.heads,
            window_size=8,
            drop_path_rate=size.drop_path,
        )
        self.mask_token = nn.Parameter(torch.zeros(size.width))
        self.head = nn.Conv2d(8 * size.width, 32 * 32 * channels, 1)

    def forward(self, scaled: Tensor, mask: Tensor) -> Tensor:
        """The masked L1 loss."""
        hidden = mask.repeat_interleave(2, 1).repeat_interleave(2, 2)
        tokens = torch.where(hidden[..., None], self.mask_token, self.swin.patch_embed(scaled))
        features = self.swin.norm(self.swin.layers(tokens)).permute(0, 3, 1, 2)
        errors = (F.pixel_shuffle(self.head(features), 32).float() - scaled).abs()
        hidden = hidden.repeat_interleave(4, 1).repeat_interleave(4, 2)[:, None]
        return (errors * hidden).sum() / (hidden.sum() * scaled.shape[1])


def run(race: Race) -> list[Result]:
    """Our step includes decoding, cropping and masking. The baseline is handed finished tensors."""
    device = local_device()
    on_gpu = device.type != "cpu"
    preset, batch_size, steps = _SHAPES["gpu" if on_gpu else "cpu", race.size]
    changes: dict[str, object] = {
        "train.batch_size": batch_size,
        "train.compile": on_gpu,
        "optimizer.name": "adamw",
    }
    changes |= PLAIN_RECIPE
    job = bare_job(preset, noise_store(race.folder, 32), changes)
    loop, _ = job.start(World(device), lambda _: None)
    batches, dtype = job.feed.training(0, 0, 1), loop.engine.optimizer.dtype

    assert isinstance(job.card.architecture, SwinSize)
    model = TimmSimMim(job.card.architecture).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.05)
    scaled = torch.rand(batch_size, 14, 128, 128, device=device)
    mask = torch.rand(batch_size, 16, 16, device=device) < 0.6

    def baseline_step(checkpointing: bool) -> None:
        model.swin.set_grad_checkpointing(checkpointing)
        with torch.autocast(device.type, dtype if on_gpu else None, enabled=on_gpu):
            loss = model(scaled, mask)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def timed(step: Callable[[], object]) -> Callable[[], float]:
        def work() -> None:
            for _ in range(steps):
                step()
            if on_gpu:
                torch.accelerator.synchronize()

        return rate(work, steps * batch_size)

    rates = race.rates(
        {
            "ours": timed(lambda: loop.step(batches, 0)),
            "timm": timed(lambda: baseline_step(checkpointing=True)),
            "timm kept": timed(lambda: baseline_step(checkpointing=False)),
        },
        rounds=7,
    )
    results = [
        compare("svtoa-step", rates["ours"], rates["timm"], "chips/s"),
        compare(
            "svtoa-step, baseline not recomputing", rates["ours"], rates["timm kept"], "chips/s"
        ),
    ]
    if on_gpu:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(scaled[:1], mask[:1])
        percent = 100 * 3 * counter.get_total_flops() / _H100_FLOP_PER_S
        ours, theirs = ([percent * r for r in rates[name]] for name in ("ours", "timm"))
        results.append(compare("model FLOPs", ours, theirs, "% of an H100's peak"))
    return results
