"""What counts as good control of the logged reactor."""


def reward(observation, action, next_observation):
    """An error of 10 K costs 1 in a step, and a coolant that is 20 K from its usual costs 0.01."""
    error, effort = next_observation[0] - 350, action[0] - 300
    return -((error / 10) ** 2 + 0.01 * (effort / 20) ** 2)
