"""An agent of your own: DQN with a loss that penalises overestimates more than underestimates.

python -m driver --agent examples/custom_agent.py:cautious_dqn
"""

from typing import Any

import exarl_lite

CAUTION = 0.6  # the weight of an overestimate; 0.5 weights both kinds of error equally


def expectile_loss(terms: Any) -> Any:
    from keras import ops  # imported here, because actors read this file and need no Keras

    error = terms.target - terms.q_taken  # (batch, time)
    return ops.where(error < 0, CAUTION, 1 - CAUTION) * ops.square(error)


cautious_dqn = exarl_lite.Agent(based_on="DQN", loss=expectile_loss, defaults={"return_steps": 3})
