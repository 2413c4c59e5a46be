"""Storage, the commit log, and the dataset's writer and reader."""
