"""RLDS: episodes as TensorFlow Datasets stores them, one to a TFRecord record."""
