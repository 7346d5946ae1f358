"""Write a rank's shards, read them back, and export a Hugging Face folder."""
