"""Files on local disk, in the three clouds, and read-only at any other fsspec URL."""
