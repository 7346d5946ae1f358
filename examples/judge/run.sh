#!/usr/bin/env bash
# The demo, scored by a language model that compares each response with the row's answer.
# Hardware: a CPU, and whatever serves the judge.
# Data: generated automatically.
# Name an OpenAI-style API in JUDGE_URL. JUDGE_MODEL is needed if it has several models, and JUDGE_API_KEY if it wants a key:
#   JUDGE_URL=http://127.0.0.1:8000/v1 examples/judge/run.sh
# Extra arguments are passed on as overrides, such as reward.judge.mode=rank.
set -euo pipefail
here=$(dirname "$0")

judge=(reward.judge.url="'${JUDGE_URL:?names the API of the judge}'")
if [[ -n ${JUDGE_MODEL:-} ]]; then judge+=(reward.judge.model="'$JUDGE_MODEL'"); fi
if [[ -n ${JUDGE_API_KEY:-} ]]; then judge+=(reward.judge.api_key_env=JUDGE_API_KEY); fi

exec "$here/../demo/run.sh" custom_reward_function.path=null "${judge[@]}" "$@"
