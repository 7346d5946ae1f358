#!/usr/bin/env bash
# The demo's task with rejection-sampling fine-tuning, an algorithm that a plugin adds.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/run.sh" \
  trainer.plugins="'$here/rejection_sampling.py'" \
  algorithm.name=rejection_sampling \
  "$@"
