#!/usr/bin/env bash
# The demo, scored by a language model behind an OpenAI-compatible endpoint.
# Hardware: a CPU, and whatever serves the judge.
# Needs: pip install openai
# Data: generated automatically.
# Extra arguments are passed on as overrides. Name the endpoint and the judge's model in the environment:
#   JUDGE_URL=http://127.0.0.1:8000/v1 JUDGE_MODEL=Qwen/Qwen3-8B examples/judge/run.sh
set -euo pipefail
here=$(dirname "$0")

exec "$here/../demo/run.sh" \
  custom_reward_function.path="'$here/score.py'" \
  custom_reward_function.reward_kwargs.url="'${JUDGE_URL:?names the endpoint}'" \
  custom_reward_function.reward_kwargs.model="'${JUDGE_MODEL:?names the model behind it}'" \
  "$@"
