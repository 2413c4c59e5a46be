"""Loading a dataset without Beam, for training and analysis."""
