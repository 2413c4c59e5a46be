"""RLlib's offline files, read without Ray."""
