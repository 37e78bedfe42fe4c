"""Starting Keras, and what differs between TensorFlow and JAX."""
