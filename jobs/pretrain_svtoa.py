"""Pre-train SatVision-TOA. Arguments are `key=value` changes to the preset.

    python jobs/pretrain_svtoa.py data.store=abi.zarr run.name=first
    ray job submit -- python jobs/pretrain_svtoa.py data.store=/data/abi.zarr cluster.workers=2

With no arguments it trains on synthetic demo data. Copy it and change the preset for a real run.
"""

import sys

from allsky.cli.main import main

PRESET = "svtoa-tiny"

if __name__ == "__main__":
    main(["train", PRESET, *sys.argv[1:]])
