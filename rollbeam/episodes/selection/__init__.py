"""Choosing whole episodes by a predicate."""
