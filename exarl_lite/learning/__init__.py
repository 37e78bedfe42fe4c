"""From a loss to new weights: the train step, Adam and running statistics."""
