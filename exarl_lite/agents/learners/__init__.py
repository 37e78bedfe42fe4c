"""A learner for each source of data. It makes batches, and runs any algorithm's losses on them."""
