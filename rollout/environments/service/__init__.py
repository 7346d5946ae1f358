"""The process that serves a replica's episodes, so that no text waits for the engine's GIL."""
