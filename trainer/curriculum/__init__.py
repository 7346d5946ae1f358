"""Which prompts a run samples, how many responses each gets, and which groups it trains on."""
