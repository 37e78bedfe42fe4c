"""Actor-critics that learn Box actions from replay: SAC, TD3 and DDPG."""
