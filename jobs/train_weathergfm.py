"""Train WeatherGFM. Arguments are `key=value` changes to the preset.

    python jobs/train_weathergfm.py data.store=sevir.zarr run.name=first
    ray job submit -- python jobs/train_weathergfm.py data.store=/data/sevir.zarr cluster.workers=2

With no arguments it trains on synthetic demo data. Copy it and change the preset for a real run.
"""

import sys

from allsky.cli.main import main

PRESET = "weathergfm-tiny"

if __name__ == "__main__":
    main(["train", PRESET, *sys.argv[1:]])
