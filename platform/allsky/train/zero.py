"""The DeepSpeed engine. Every use of DeepSpeed, private parts included, is in this file."""

import logging
import os
from typing import Any

import torch
from torch import Tensor, nn

from allsky.train.engine import Engine
from allsky.train.hardware import Fit
from allsky.train.optimizer import Optimizer
from allsky.train.pieces import Piece, whole_pieces
from allsky.train.settings import ClusterSettings
from allsky.train.world import World

# DeepSpeed allocates whole buckets, by default of 2 GB, however small the model is.
_MAX_BUCKET_ELEMENTS = 50_000_000


class ZeroEngine(Engine):
    """ZeRO stages 0 to 3, in a process group that already exists."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, fit: Fit, settings: ClusterSettings
    ) -> None:
        self.stage, self.offload = settings.stage(optimizer.world.size), settings.offload
        super().__init__(model, optimizer, fit)
        self.replicated = self.stage == 0

    def _start(self, model: nn.Module) -> None:
        if self.world.device.type == "cpu":
            os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        # Otherwise each CPU run first compiles a C++ extension, for over a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

        whole = whole_pieces(model)
        self._engine, zero, _, _ = deepspeed.initialize(
            model=self.module,
            optimizer=self.optimizer,
            config=self._config(sum(piece.count for piece in whole if piece.holder.requires_grad)),
        )
        self.module = self._engine
        if self.stage == 0:
            self._engine.enable_backward_allreduce = self.world.size > 1
            self.optimizer.bind(whole)
            return
        own_piece = _stage_3_piece if self.stage == 3 else _stage_1_or_2_piece

        def scaled_norm() -> Tensor:
            norm = torch.inf if zero.overflow else zero._global_grad_norm
            return torch.as_tensor(norm, dtype=torch.float32, device=self.world.device)

        pieces = [
            own_piece(zero, piece, self.world.rank)
            if piece.holder.requires_grad
            else _frozen_piece(piece, self.stage, self.world)
            for piece in whole
        ]
        self.optimizer.bind(pieces, scaled_norm)

    def _config(self, parameter_count: int) -> dict[str, Any]:
        on_gpu = self.world.device.type != "cpu"
        bucket = min(_MAX_BUCKET_ELEMENTS, 2 * parameter_count)
        zero: dict[str, Any] = {
            "stage": self.stage,
            "overlap_comm": on_gpu,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
        }
        if self.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
            if self.stage == 3:
                zero["offload_param"] = zero["offload_optimizer"]
        return {
            # The loop does the batching and the averaging, and the optimiser the clipping.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        # DeepSpeed averages over ranks, where the parts of a loss should add up.
        self._engine.backward(loss * (self.optimizer.loss_scale * self.world.size))
        if not last:
            self._engine.step()

    def _update(self) -> None:
        self._engine.step()


def _frozen_piece(whole: Piece, stage: int, world: World) -> Piece:
    """Stage 3 deals each frozen weight out by itself. Below that, ranks only share its saving."""
    parameter: Any = whole.holder
    each = -(-whole.count // world.size)
    start = min(world.rank * each, whole.count)
    holder, offset = (parameter.ds_tensor, 0) if stage == 3 else (parameter, start)
    return Piece(whole.name, whole.shape, start, min(each, whole.count - start), holder, offset)


def _stage_1_or_2_piece(zero: Any, whole: Piece, rank: int) -> Piece:
    parameter: Any = whole.holder
    group = next(n for n, held in enumerate(zero.bit16_groups) if any(p is parameter for p in held))
    holder = zero.single_partition_of_fp32_groups[group]
    if (mapping := parameter._hp_mapping) is None:
        return Piece(whole.name, whole.shape, 0, 0, holder, 0)
    own, offset = mapping.lp_fragment_address, mapping.hp_fragment_address.start
    return Piece(whole.name, whole.shape, own.start, own.numel, holder, offset)


def _stage_3_piece(zero: Any, whole: Piece, rank: int) -> Piece:
    group, offset, padded_count = zero.grad_position[zero.get_param_id(whole.holder)]
    start = min(rank * padded_count, whole.count)
    count = min(padded_count, whole.count - start)
    holder = zero.fp32_partitioned_groups_flat[group]
    return Piece(whole.name, whole.shape, start, count, holder, offset)
