"""Off-policy estimators: array maths only."""
