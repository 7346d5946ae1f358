"""Generation, from token ids to episodes: the batch type, the tokenizer, the engines and their
scheduler."""
