"""Fused AdamW and Muon, with clipping and loss scaling, on whole or partitioned parameters.

DeepSpeed is handed this optimiser with its own clipping and scaling switched off. It would clip
Muon's orthogonalised update, and float16's still-scaled gradient, in place of the true gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from allsky.models.blocks import blocks_after
from allsky.models.kernels import product
from allsky.train.optimizer_settings import OptimizerSettings
from allsky.train.pieces import Piece
from allsky.train.width import Growth
from allsky.train.world import World

_NO_DECAY = ("bias", "token", "logit_scale")
_NOT_FOR_MUON = ("embed", "head")
_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_SLOTS = {"adamw": ("exp_avg", "exp_avg_sq"), "muon": ("momentum",), "frozen": ()}
# A loss is a mean over the batch, so each value's gradient shrinks as the batch grows.
_FIRST_LOSS_SCALE_PER_SAMPLE = 2.0**14
_LOSS_SCALE_DOUBLES_EVERY = 1000


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring all singular values near 1 with five Newton–Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp(min=1e-7)
    x = x.to(dtype).contiguous()
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = product(x, x)
        step = product(gram, gram).mul_(c).add_(gram, alpha=b)
        step.diagonal().add_(a)
        x = product(step, x.T)
    return (x.T if tall else x).float()


def _groups(
    model: nn.Module, settings: OptimizerSettings, growth: Mapping[str, Growth]
) -> list[dict[str, Any]]:
    members: dict[tuple[str, float, float, float], list[Tensor]] = defaultdict(list)
    later_blocks = blocks_after(model)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        decays = parameter.ndim > 1 and not any(word in name for word in _NO_DECAY)
        hidden = decays and parameter.ndim == 2 and not any(word in name for word in _NOT_FOR_MUON)
        rule = settings.name if hidden else "adamw"
        factor = growth.get(name, Growth()).rate_factor(rule)
        by_layer = (settings.layer_decay or 1) ** later_blocks[name]
        # A step shrinks weights by rate × decay, which so stays the same at every width.
        members[rule, factor, by_layer, settings.weight_decay * decays / factor].append(parameter)
    keys = ("rule", "rate_factor", "layer_factor", "weight_decay")
    return [
        {"params": parameters, **dict(zip(keys, values, strict=True))}
        for values, parameters in members.items()
    ]


class Optimizer(torch.optim.Optimizer):
    """Make it from the model, let the engine partition that, then `bind` it to the pieces.

    A step whose gradient is not finite changes nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        world: World,
        dtype: torch.dtype,
        batch_size: int = 1,
        growth: Mapping[str, Growth] | None = None,
    ) -> None:
        groups = _groups(model, settings, growth or {})
        super().__init__(groups, {"lr": settings.rate})
        self.settings, self.world, self.dtype = settings, world, dtype
        self.scale_loss = dtype == torch.float16
        first_scale = _FIRST_LOSS_SCALE_PER_SAMPLE * batch_size if self.scale_loss else 1.0
        self.loss_scale = torch.tensor(first_scale, device=world.device)
        rule_of = {id(parameter): g["rule"] for g in groups for parameter in g["params"]}
        self._rules = {name: rule_of.get(id(p), "frozen") for name, p in model.named_parameters()}
        self._rate, self._steps_done = settings.rate, 0

    def bind(self, pieces: list[Piece], scaled_norm: Callable[[], Tensor] | None = None) -> None:
        """Allocate the state. `scaled_norm` gives the global norm where no rank sees it all."""
        self.pieces, self._given_norm = pieces, scaled_norm
        self._pieces_in: dict[Tensor, list[Piece]] = defaultdict(list)
        for piece in (piece for piece in pieces if self._rules[piece.name] != "frozen"):
            self._pieces_in[piece.holder].append(piece)
        for holder, held in self._pieces_in.items():
            slots = _SLOTS[self._rules[held[0].name]]
            self.state[holder].update({slot: torch.zeros_like(holder) for slot in slots})
        partial = [0 < piece.count < piece.shape.numel() for piece in pieces]
        anywhere = self.world.sum(torch.tensor(partial, device=self.world.device).int()).tolist()
        self._split = {piece.name for piece, split in zip(pieces, anywhere, strict=True) if split}

    def slots(self, piece: Piece) -> dict[str, Tensor]:
        """Views of the optimiser's state for a piece. A frozen weight has none."""
        slots = _SLOTS[self._rules[piece.name]]
        return {slot: piece.of(self.state[piece.holder][slot]) for slot in slots}

    def begin_step(self, steps_done: int, rate: float) -> None:
        self._steps_done, self._rate = steps_done, rate

    def end_step(self) -> Tensor:
        """Adapt the loss scale, and return the true norm of the gradient before clipping."""
        scaled_norm = self._given_norm() if self._given_norm else self._scaled_norm
        norm = scaled_norm / self.loss_scale
        if self.scale_loss:
            growth = 2.0 if (self._steps_done + 1) % _LOSS_SCALE_DOUBLES_EVERY == 0 else 1.0
            self.loss_scale = self.loss_scale * torch.where(norm.isfinite(), growth, 0.5)
        return norm

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the groups in `param_groups`, which ZeRO shows one at a time."""
        holders = [holder for group in self.param_groups for holder in group["params"]]
        for holder in holders:
            if holder.grad is None:  # as under ZeRO, where an unused parameter's gradient is 0
                holder.grad = torch.zeros_like(holder)
        if self._given_norm:
            self._scaled_norm = self._given_norm()
        else:
            self._scaled_norm = nn.utils.get_total_norm([holder.grad for holder in holders])

        divisor = self.loss_scale
        if self.settings.clip_norm:
            divisor = torch.maximum(divisor, self._scaled_norm / self.settings.clip_norm)
        skip = ~self._scaled_norm.isfinite()
        for group in self.param_groups:
            if group["params"]:
                device = group["params"][0].device
                update = self._muon if group["rule"] == "muon" else self._adamw
                rate = self._rate * group["rate_factor"] * group["layer_factor"]
                update(group, rate, divisor.to(device), skip.to(device))

    def _adamw(self, group: dict[str, Any], rate: float, divisor: Tensor, skip: Tensor) -> None:
        holders = group["params"]
        # The count comes from the loop, so that the state is nothing but per-element values.
        counts = torch.full((len(holders),), float(self._steps_done), device=divisor.device)
        adamw(
            holders,
            [holder.grad for holder in holders],
            [self.state[holder]["exp_avg"] for holder in holders],
            [self.state[holder]["exp_avg_sq"] for holder in holders],
            [],
            list(counts),
            fused=True,
            grad_scale=divisor,
            found_inf=skip.float(),
            amsgrad=False,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            lr=rate,
            weight_decay=group["weight_decay"],
            # A wider layer's gradients are smaller too.
            eps=self.settings.epsilon * group["rate_factor"],
            maximize=False,
        )

    def _muon(self, group: dict[str, Any], rate: float, divisor: Tensor, skip: Tensor) -> None:
        step_size, decay = torch.where(skip, 0.0, rate), group["weight_decay"]
        for holder in group["params"]:
            assert holder.grad is not None
            momentum = self.state[holder]["momentum"]
            gradient = torch.where(skip, momentum, holder.grad / divisor)
            momentum.lerp_(gradient, 1 - _MUON_MOMENTUM)
            direction = gradient.lerp_(momentum, _MUON_MOMENTUM)
            for piece in self._pieces_in[holder]:
                matrix = self._assemble(piece, direction)
                if piece.count:
                    # Scaled to the size of AdamW's updates, so that one rate serves both.
                    update = orthogonalise(matrix, self.dtype) * (0.2 * max(piece.shape) ** 0.5)
                    own = update.flatten()[piece.start : piece.start + piece.count]
                    weights = piece.of(holder)
                    weights -= step_size * own.to(holder.device).add(weights, alpha=decay)

    def _assemble(self, piece: Piece, direction: Tensor) -> Tensor:
        """The whole matrix of a piece. Only matrices that straddle ranks are communicated."""
        own = piece.of(direction).to(self.world.device)
        if piece.name not in self._split:
            return own.view(-1, piece.shape[1])
        whole = own.new_zeros(piece.shape.numel())
        whole[piece.start : piece.start + piece.count] = own
        return self.world.sum(whole).view(piece.shape)
