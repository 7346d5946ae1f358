#!/bin/bash
echo $((123 * 456)) > /app/answer.txt
