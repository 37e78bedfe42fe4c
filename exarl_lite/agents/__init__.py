"""How to act (NumPy) and how to learn (Keras), in separate modules."""
