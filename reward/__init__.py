"""Text in, score out: the built-in scorers, users' functions, and the processes that run both."""
