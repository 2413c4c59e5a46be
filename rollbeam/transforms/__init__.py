"""Beam transforms: thin wrappers over the Beam-free packages."""
