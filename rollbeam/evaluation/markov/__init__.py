"""Estimators that take the observation for a Markov state, and so need no product of weights."""
