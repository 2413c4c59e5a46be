"""Stable Baselines 2 expert files and imitation's trajectories, both numpy archives."""
