#!/bin/bash
echo 'from statistics import median' > /app/stats.py
