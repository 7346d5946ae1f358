"""A server for Tinker's SDK: its protocol, over a `Session`.

All of its state belongs to one event loop, on a thread beside the session's. The messages are the
installed SDK's own classes.
"""

from trainer.serve.command import main

__all__ = ["main"]
