"""Score one model under random, bank and searched prompts.

    python tuning/prompt_strategy.py study.model=models:/radar/latest data.store=radar.zarr

Arguments are `key=value` changes. With none it runs on synthetic demo data. For the paper's size,
copy it and add `-paper` to the study's name.
"""

import sys

from allsky.cli.main import main

STUDY = "prompt-strategy"

if __name__ == "__main__":
    main(["sweep", STUDY, *sys.argv[1:]])
