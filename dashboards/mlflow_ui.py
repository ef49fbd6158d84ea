"""Open MLflow on allsky's runs and models, for this machine alone.

python dashboards/mlflow_ui.py --port 5001
"""

import sys

from allsky.cli.main import main

if __name__ == "__main__":
    main(["ui", *sys.argv[1:]])
