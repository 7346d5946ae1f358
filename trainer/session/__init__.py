"""A session: the verbs of training and sampling, for a loop that someone else has written."""
