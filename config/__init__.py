"""Settings: their schema, how a launch line becomes one, and the error for a user's mistake."""
