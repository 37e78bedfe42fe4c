"""What a user waits for besides the simulator: the start, and the learner."""
