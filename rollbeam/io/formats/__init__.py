"""Readers of episode formats, one module each."""
