"""Paths in S3 and Google Cloud Storage."""

from pathlib import Path
from typing import cast


def bucket_path(url: str) -> Path:
    from upath import UPath

    return cast(Path, UPath(url.rstrip("/"), use_listings_cache=False))
