#!/usr/bin/env bash
# Submit a recipe to a Ray cluster that is running. The working directory travels with the job and must hold the recipe:
#   examples/ray/submit.sh examples/deepscaler/16k.sh trainer.default_local_dir=/shared/runs/16k
# Hardware: the recipe's, with Tandem installed on every node. RAY_API_SERVER_ADDRESS names the head.
# Data: the recipe's, on storage that the head sees.
# Further arguments are overrides.
set -euo pipefail
recipe=${1:?names a recipe, such as examples/gsm8k/grpo.sh}
shift

exec ray job submit --address="${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" --working-dir . -- bash "$recipe" "$@"
