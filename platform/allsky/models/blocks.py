"""What the training code may assume about a model's repeated blocks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class RepeatedBlock(nn.Module):
    """The unit that is compiled, and that is recomputed when memory is short."""

    def __init__(self, input_values: int, activation_values: int) -> None:
        """Per sample: the size of the block's input, and of all that its backward pass needs."""
        super().__init__()
        self.input_values, self.activation_values = input_values, activation_values
        self.recompute = False

    def run(self, function: Callable[..., Tensor], *arguments: Tensor | None) -> Tensor:
        """Call `function`, keeping only its arguments for the backward pass if told to."""
        if self.recompute and torch.is_grad_enabled():
            # Blocks draw no random numbers of their own, so there is no generator to restore.
            return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        return function(*arguments)


def repeated_blocks(model: nn.Module) -> list[RepeatedBlock]:
    """A model's blocks, from input to output."""
    return [module for module in model.modules() if isinstance(module, RepeatedBlock)]


def blocks_after(model: nn.Module) -> dict[str, int]:
    """For each parameter, how many blocks the model declares after it."""
    counts: dict[str, int] = {}
    left = len(repeated_blocks(model))
    for prefix, module in model.named_modules():
        left -= isinstance(module, RepeatedBlock)
        counts |= {name: left for name, _ in module.named_parameters(prefix, recurse=False)}
    return counts
