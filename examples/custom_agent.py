"""An agent of your own: DQN with a cautious loss, which fears overestimates more than the reverse.

python -m driver --agent examples/custom_agent.py:cautious_dqn
"""

from typing import Any

import exarl_lite

CAUTION = 0.6  # 0.5 is the plain squared error


def expectile_loss(terms: Any) -> Any:
    from keras import ops  # here, so that actor ranks, which also read this file, stay light

    error = terms.target - terms.q_taken  # (batch, time)
    return ops.where(error < 0, CAUTION, 1 - CAUTION) * ops.square(error)


cautious_dqn = exarl_lite.Agent(based_on="DQN", loss=expectile_loss, defaults={"return_steps": 3})
