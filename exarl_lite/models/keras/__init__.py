"""A spec in Keras, for learning and export."""
