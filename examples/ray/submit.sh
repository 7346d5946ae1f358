#!/usr/bin/env bash
# Submit a recipe to a running Ray cluster. The working directory is uploaded with the job and must contain the recipe:
#   examples/ray/submit.sh examples/deepscaler/16k.sh trainer.default_local_dir=/shared/runs/16k
# Hardware: what the recipe needs, with Tandem installed on every node. RAY_API_SERVER_ADDRESS names the head.
# Data: what the recipe needs, on storage that the head node can read.
# Extra arguments are passed on as overrides.
set -euo pipefail
recipe=${1:?names a recipe, such as examples/gsm8k/grpo.sh}
shift

exec ray job submit --address="${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" --working-dir . -- bash "$recipe" "$@"
