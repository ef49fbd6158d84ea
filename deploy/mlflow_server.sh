#!/usr/bin/env bash
# An MLflow server on loopback that outlives its machine: mlflow_server.sh s3://BUCKET [PORT]
#
# Models and pictures go straight to the bucket. Litestream copies each change of the database there
# within a second, and a new machine begins from that copy. Run one such server for each bucket.
set -euo pipefail
bucket=${1:?Give a bucket, as in s3://NAME} port=${2:-5000}
folder=${ALLSKY_HOME:-$HOME/.allsky}/server
mkdir -p "$folder"

cat > "$folder/litestream.yml" <<END
dbs:
  - path: $folder/mlflow.db
    replica:
      url: $bucket/mlflow/database
      endpoint: ${AWS_ENDPOINT_URL:-}
END
export LITESTREAM_CONFIG=$folder/litestream.yml
export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=''
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false

litestream restore -if-db-not-exists -if-replica-exists "$folder/mlflow.db"
exec litestream replicate -exec "mlflow server --host 127.0.0.1 --port $port --workers 1 \
  --backend-store-uri sqlite:///$folder/mlflow.db --artifacts-destination $bucket/mlflow/artifacts"
