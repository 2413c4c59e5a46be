"""Turning records into steps and episodes, whether they come from tables, dicts or events."""
