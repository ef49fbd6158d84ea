"""Train on one, four and all tasks, and score each mix on every task.

    python tuning/task_mix.py recipe=weathergfm-radar data.store=radar.zarr

Arguments are `key=value` changes. With none it runs on synthetic demo data. For the paper's size,
copy it and add `-paper` to the study's name.
"""

import sys

from allsky.cli.main import main

STUDY = "task-mix"

if __name__ == "__main__":
    main(["sweep", STUDY, *sys.argv[1:]])
