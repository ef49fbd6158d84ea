"""Find how far a batch can grow before it wastes compute.

    python tuning/batch_size.py data.store=modis.zarr study.batch_sizes=8,32,128

Arguments are `key=value` changes. With none it runs on synthetic demo data. For the paper's size,
copy it and add `-paper` to the study's name.
"""

import sys

from allsky.cli.main import main

STUDY = "batch-size"

if __name__ == "__main__":
    main(["sweep", STUDY, *sys.argv[1:]])
