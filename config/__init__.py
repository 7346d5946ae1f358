"""The settings: their schema, how a command line becomes a `Config`, and the errors that users
see."""
