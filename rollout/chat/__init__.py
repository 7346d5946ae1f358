"""An episode as messages: their tokens, the replies that are read from them, and their record."""
