"""Zarr stores, in and out."""
