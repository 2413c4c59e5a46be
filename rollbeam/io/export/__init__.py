"""Building an export in another format, and publishing it once."""
