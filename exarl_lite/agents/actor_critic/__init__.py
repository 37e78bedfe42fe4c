"""Actor-critics that learn from fresh rollouts: A3C and PPO."""
