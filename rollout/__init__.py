"""Token ids in, episodes out: the batch type, the tokenizer, the engines and the loop that drives them."""
