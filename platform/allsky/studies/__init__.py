"""Sweeps, scaling laws and plans."""
