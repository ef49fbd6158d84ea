"""Sweep SatVision over size, budget and distinct chips, and fit the law.

    python tuning/svtoa_scaling.py data.store=modis.zarr study.sizes=16,32,64

Arguments are `key=value` changes. With none it runs on synthetic demo data. For the paper's size,
copy it and add `-paper` to the study's name.
"""

import sys

from allsky.cli.main import main

STUDY = "svtoa-scaling"

if __name__ == "__main__":
    main(["sweep", STUDY, *sys.argv[1:]])
