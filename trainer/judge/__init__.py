"""A language model behind an OpenAI-style URL that grades or ranks responses."""
