#!/bin/bash
passed=0
while read -r numbers expected; do
  # The agent's code only prints its result, so that it cannot pass by exiting early.
  result=$(python3 -c "from stats import median; print(float(median($numbers)))" </dev/null)
  [[ $result == "$expected" ]] && passed=$((passed + 1))
done < /tests/cases.txt
total=$(wc -l < /tests/cases.txt)
# That code could have left its own file or link here.
rm -rf /logs/verifier/reward.*
echo "{\"reward\": $((passed == total)), \"passed\": $passed}" > /logs/verifier/reward.json
