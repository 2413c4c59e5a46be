"""The transforms for unbounded input, and the streaming job."""
