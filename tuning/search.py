"""Search any recipe keys with Optuna and ASHA.

    python tuning/search.py data.store=abi.zarr 'study.space={optimizer.rate: 1e-4..1e-2}'

Arguments are `key=value` changes. With none it runs on synthetic demo data. For the paper's size,
copy it and add `-paper` to the study's name.
"""

import sys

from allsky.cli.main import main

STUDY = "search"

if __name__ == "__main__":
    main(["sweep", STUDY, *sys.argv[1:]])
