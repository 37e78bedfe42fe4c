"""Q-learning: DQN and R2D2."""
