"""Algorithms as a user would write them, on public names only."""

import dataclasses
import enum

from pydantic import BaseModel, Field, model_validator

from exarl_lite import Algorithm, Head, Network


class TD3Settings(BaseModel):
    policy_delay: int = 2
    smoothing: float = 0.1
    critic_widths: tuple[int, ...] = (32,)


def td3_networks(settings, actions):
    policy = {"mean": Head(actions.width, gain=0.01), "log_std": Head(actions.width, constant=True)}
    twins = dict.fromkeys(("q1", "q2"), Head(1, hidden=settings.critic_widths))
    return {
        "actor": Network(heads=policy, target=True, period=settings.policy_delay),
        "critic": Network(heads=twins, target=True, takes_action=True, learning_rate=0.01),
    }


def critic_loss(settings, networks, batch):
    from keras import ops

    action = ops.tanh(networks["actor"].next(target=True)["mean"])
    noise = settings.smoothing * batch.noise(action.shape)
    later = networks["critic"].next(ops.clip(action + noise, -1, 1), target=True)
    target = batch.reward + batch.discount * ops.minimum(later["q1"], later["q2"])[:, :, 0]
    first, second = (target - q[:, :, 0] for q in networks["critic"].now(batch.action).values())
    return {"loss": first**2 + second**2, "td_error": first, "noise": noise[:, :, 0]}


def actor_loss(settings, networks, batch):
    from keras import ops

    action = ops.tanh(networks["actor"].now()["mean"])
    return {"loss": -networks["critic"].now(action)["q1"][:, :, 0], "one": 1}


td3 = Algorithm(
    acting="tanh_gaussian",
    data="replay",
    networks=td3_networks,
    losses={"critic": critic_loss, "actor": actor_loss},
    settings=TD3Settings,
    defaults={"return_steps": 1, "target_update_interval": 1, "tau": 0.05},
)


def reinforce_loss(settings, networks, batch):
    """One-step actor-critic."""
    from keras import ops

    now, later = networks["net"].now(), networks["net"].next()
    error = batch.reward + batch.discount * later["value"][:, :, 0] - now["value"][:, :, 0]
    return error**2 - batch.log_prob_and_entropy(now)[0] * ops.stop_gradient(error)


one_step = Algorithm(
    acting="categorical",
    data="rollouts",
    networks=lambda _, x: {"net": Network(heads={"logits": Head(x.width), "value": Head(1)})},
    losses={"net": reinforce_loss},
    defaults=lambda model_type: {"learning_rate": 0.01 if model_type == "MLP" else 0.005},
)


class Mode(enum.Enum):
    PLAIN, FANCY = "plain", "fancy"


class Assorted(BaseModel):
    count: int = Field(3, ge=1, description="How many.")
    widths: list[int] = [1]
    options: dict[str, float] = {}
    limit: float | None = 1.0
    mode: Mode = Mode.PLAIN
    layout: int = Field(1, frozen=True)
    huber_delta: str = "mine"  # DQN has a key of this name
    discount: float = 0.5  # and EXARL these two
    mem_length: int = 7

    @model_validator(mode="after")
    def fits(self):
        if self.count == self.mem_length:
            raise ValueError("count and mem_length must differ")
        return self


assorted = dataclasses.replace(one_step, settings=Assorted)
