"""The one training loop, with its engines, optimiser and checkpoints."""
