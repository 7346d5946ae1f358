#!/bin/bash
cut -d' ' -f2,3 /app/logs/services.txt | grep ^ERROR | sort | uniq -c | sort -n | tail -n 1 | grep -o '[a-z]*$' > /app/answer.txt
