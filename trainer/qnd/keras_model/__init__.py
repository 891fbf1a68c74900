"""What both `qnd.fit` and the Keras engine need of a Keras model."""
