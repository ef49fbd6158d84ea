"""Presets, and how a recipe becomes a run."""
