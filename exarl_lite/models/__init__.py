"""One plain model spec, run by Keras for learning and by NumPy for acting."""
