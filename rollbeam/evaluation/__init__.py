"""Evaluating policies on episodes, without Beam: scoring, accumulating and the result."""
