"""Minari datasets, in each of their three storages."""
