"""Scores as pure functions: sums first, ratios last."""
