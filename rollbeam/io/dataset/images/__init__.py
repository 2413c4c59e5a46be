"""The encodings of images inside data files."""
