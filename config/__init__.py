"""The settings: their schema, how a command line becomes a `Config`, and users' errors."""
