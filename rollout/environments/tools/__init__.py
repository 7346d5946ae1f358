"""The tools that a model calls, and the processes in which they run."""
