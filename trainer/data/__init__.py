"""Read the user's data files, and turn their rows into tokenized prompts and SFT examples."""
