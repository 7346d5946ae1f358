"""The HTTP endpoint through which an agent reaches the model with the client that it already
uses."""
