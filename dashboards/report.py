"""Write a report of some runs or studies, or of all of them.

    python dashboards/report.py radar-scaling --out radar.html --export paper

Copy it and fill in NAMES to keep a report that you make often.
"""

import sys

from allsky.cli.main import main

NAMES: list[str] = []

if __name__ == "__main__":
    main(["report", *NAMES, *sys.argv[1:]])
