"""The process that serves a replica's episodes, so that no text is handled under the engine's
GIL."""
