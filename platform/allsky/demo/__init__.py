"""Synthetic input in the instruments' real formats."""
