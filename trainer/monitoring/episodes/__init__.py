"""The record of an episode: how it is made, which ones a run keeps, and how they are read."""
