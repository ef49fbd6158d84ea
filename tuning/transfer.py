"""Compare pre-trained encoders with the same ones from scratch, on more and more labels.

    python tuning/transfer.py data.store=clouds.zarr study.parents=models:/first/latest

Arguments are `key=value` changes. With none it runs on synthetic demo data. For the paper's size,
copy it and add `-paper` to the study's name.
"""

import sys

from allsky.cli.main import main

STUDY = "transfer"

if __name__ == "__main__":
    main(["sweep", STUDY, *sys.argv[1:]])
