"""CartPole-v1 and Pendulum-v1 with their velocities hidden, so that balancing needs memory.

python -m driver --agent R2D2 --env examples/no_velocity.py:make
python -m driver --agent SAC --model_type LSTM --env examples/no_velocity.py:pendulum
"""

import gymnasium
from gymnasium.wrappers import TransformObservation

POSITIONS = [0, 2]  # the indices of the cart's position and the pole's angle


def make(render_mode: str | None = None) -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1", render_mode=render_mode, disable_env_checker=True)
    low, high = env.observation_space.low, env.observation_space.high
    space = gymnasium.spaces.Box(low[POSITIONS], high[POSITIONS])
    return TransformObservation(env, lambda observation: observation[POSITIONS], space)


def pendulum(render_mode: str | None = None) -> gymnasium.Env:
    env = gymnasium.make("Pendulum-v1", render_mode=render_mode, disable_env_checker=True)
    space = gymnasium.spaces.Box(-1, 1, (2,))  # the cosine and sine of the angle
    return TransformObservation(env, lambda observation: observation[:2], space)
