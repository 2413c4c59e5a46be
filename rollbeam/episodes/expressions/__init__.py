"""Conditions on episodes, as `--where` takes them."""
