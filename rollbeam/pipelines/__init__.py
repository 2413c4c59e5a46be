"""The commands' pipelines: options in, Beam graph out."""
