"""Which chips are worth keeping."""

import numpy as np

from allsky.prepare.fill import Block, keep
from allsky.store.packing import is_missing

MAX_MISSING_SHARE = 0.25
"""Of a chip's pixels, in the channels that its source has."""


def usable(
    samples: dict[str, np.ndarray], missing_channels: tuple[str, ...] = (), synthetic: bool = False
) -> Block:
    """The block of those chips that have enough pixels."""
    chips, absent = samples["chips"], len(missing_channels)
    missing = np.count_nonzero(is_missing(chips), axis=(1, 2, 3)) / chips[0, 0].size - absent
    return keep(
        samples,
        missing <= MAX_MISSING_SHARE * (chips.shape[1] - absent),
        f"over {MAX_MISSING_SHARE:.0%} of pixels missing",
        missing_channels=missing_channels,
        synthetic=synthetic,
    )
