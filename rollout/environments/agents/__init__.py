"""The processes in which a user's agent runs, one episode at a time."""
