"""Which part of which parameter a rank updates.

ZeRO flattens parameters and deals the result out among the ranks. The optimiser and checkpoints
work on pieces, and so are the same for every engine, stage and worker count.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Piece:
    """Elements `start` to `start + count` of a flattened parameter. It may be empty."""

    name: str
    shape: torch.Size
    start: int
    count: int
    holder: Tensor
    """The float32 tensor that holds the weights: the parameter itself, or a flat partition."""
    offset: int
    """Where the piece begins in its holder."""

    def of(self, tensor: Tensor) -> Tensor:
        """This piece of the holder, or of a tensor that is laid out like it."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.count]


def whole_pieces(model: torch.nn.Module) -> list[Piece]:
    """The pieces of a rank that holds everything. Frozen weights count: checkpoints need them."""
    return [
        Piece(name, parameter.shape, 0, parameter.numel(), parameter, 0)
        for name, parameter in model.named_parameters()
    ]
