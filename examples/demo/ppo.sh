#!/usr/bin/env bash
# The demo's task with PPO and a critic.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/run.sh" \
  algorithm.adv_estimator=gae \
  "$@"
