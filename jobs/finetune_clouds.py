"""Fine-tune SatVision-TOA to tell cloud curtains. Arguments are `key=value` changes to the preset.

    python jobs/finetune_clouds.py data.store=clouds.zarr train.init_from=models:/first/latest

With no arguments it trains from scratch on synthetic demo data. For the paper's model, copy it and
change the preset to `clouds-giant-paper`.
"""

import sys

from allsky.cli.main import main

PRESET = "clouds-tiny"

if __name__ == "__main__":
    main(["train", PRESET, *sys.argv[1:]])
