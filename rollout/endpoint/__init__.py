"""The HTTP endpoint through which an agent reaches the model with its usual client."""
