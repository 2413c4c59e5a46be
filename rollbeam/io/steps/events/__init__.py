"""Step events of a stream."""
