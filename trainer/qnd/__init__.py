"""Train a TensorFlow model on many machines."""
