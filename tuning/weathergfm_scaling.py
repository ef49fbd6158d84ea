"""Sweep WeatherGFM over size and data, beside single-task ViTs.

    python tuning/weathergfm_scaling.py recipe=weathergfm-radar data.store=radar.zarr

Arguments are `key=value` changes. With none it runs on synthetic demo data. For the paper's size,
copy it and add `-paper` to the study's name.
"""

import sys

from allsky.cli.main import main

STUDY = "weathergfm-scaling"

if __name__ == "__main__":
    main(["sweep", STUDY, *sys.argv[1:]])
