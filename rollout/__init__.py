"""Token ids in, episodes out: the batch type, the tokenizer, engines and agents."""
