"""The one definition of every setting. Agents' own defaults are in `defaults`."""

from __future__ import annotations

from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field

from exarl_lite.config.values import (
    Code,
    ConvLayers,
    Count,
    CountOrZero,
    Folder,
    FolderName,
    Fraction,
    FractionAboveZero,
    FractionBelowOne,
    Keywords,
    NonNegative,
    Number,
    Positive,
    Widths,
    Wrappers,
    one_of,
)

Q_LEARNERS = ("DQN", "R2D2")
ACTOR_CRITICS = ("A3C", "PPO")

STOP_RULES = ("target_return", "total_steps", "n_episodes", "time_limit")

RUN = "The run"
OUTPUT = "Output"
RANKS = "Ranks and devices"
STOP = "Stopping and evaluation"
MODEL = "The model"
LEARNING = "Learning"
Q_LEARNING = "Q-learning (DQN, R2D2)"
ACTOR_CRITIC = "Actor-critic (A3C, PPO)"


def _key(group: str, default: Any, description: str) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group})


class Settings(BaseModel):
    """One flat set of keys, spelt alike in JSON, as flags and as Python keywords."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    agent: Annotated[str, *one_of(*Q_LEARNERS, *ACTOR_CRITICS, or_code=True)] = _key(
        RUN, "DQN", "DQN, R2D2, A3C (A2C), PPO, or your own as path/file.py:name."
    )
    env: Code = _key(
        RUN, "CartPole-v1", "A Gymnasium id, module:id, module:Class or path/file.py:Class."
    )
    env_kwargs: Keywords = _key(RUN, {}, "Keyword arguments for the env, as a JSON object.")
    env_wrappers: Wrappers = _key(
        RUN, (), 'Innermost first: module:Class, or {"wrapper": "module:Class", "kwargs": {...}}.'
    )
    load_env_module: Folder | None = _key(
        RUN, None, "A module to import before the env is built, such as one that registers it."
    )
    load_env_path: Folder | None = _key(
        RUN, None, "A folder in which to look for the env's modules."
    )
    convert_action_type: Annotated[str, *one_of("Discrete", "False")] = _key(
        RUN, "False", "Discrete bins each dimension of a Box action space."
    )
    action_bins: Annotated[Count, Field(ge=2)] = _key(
        RUN, 11, "Bins per dimension for convert_action_type, both bounds included."
    )
    seed: CountOrZero = _key(RUN, 0, "Decides every random stream.")
    warm_start: Folder | None = _key(
        RUN, None, "A run or policy folder, of the same model, whose weights this run starts from."
    )

    output_dir: Folder = _key(
        OUTPUT, "results", "Runs are written to EXP000/RUNnnn in this folder."
    )
    experiment_id: FolderName = _key(OUTPUT, "EXP000", "The name in place of EXP000.")
    run_id: FolderName | None = _key(
        OUTPUT,
        None,
        "The name in place of RUNnnn. Unset, or a RUNnnn that is taken: the next free.",
    )
    checkpoint_interval: NonNegative = _key(
        OUTPUT, 600.0, "Seconds between checkpoints; 0: only at the start and the end."
    )
    tensorboard: bool = _key(OUTPUT, True, "Write the returns and metrics as TensorBoard events.")
    step_log: bool = _key(OUTPUT, False, "Write every env step to steps.csv, which is slow.")
    quiet: bool = _key(OUTPUT, False, "Print no progress. Notices and errors still show.")
    verbose: bool = _key(OUTPUT, False, "Show TensorFlow's own messages.")

    workflow: Annotated[str, *one_of("sync", "async", "random")] = _key(
        RANKS,
        "sync",
        "sync: in lockstep and reproducible. async: nobody waits for a slow actor. "
        "random: a baseline that learns nothing.",
    )
    envs_per_actor: Count = _key(RANKS, 4, "Envs that each actor steps together.")
    learner_procs: Count = _key(RANKS, 1, "Ranks that learn. They share batch_size and the replay.")
    process_per_env: Count = _key(
        RANKS, 1, "Ranks that share each actor's envs. Above 1, an env is built with comm=."
    )
    env_restarts: CountOrZero = _key(
        RANKS, 0, "How often each failing env may be rebuilt before the run ends."
    )
    actor_timeout: Positive | None = _key(
        RANKS, 1800.0, "Seconds of silence, as in one env call, until a rank is stuck; null: never."
    )
    backend: Annotated[str, *one_of("tensorflow", "jax")] = _key(
        RANKS, "tensorflow", "What Keras learns on: tensorflow or jax."
    )
    num_gpus: CountOrZero | None = _key(
        RANKS, None, "GPUs of each node that its learners may use, one each. Unset: all."
    )
    mixed_precision: bool = _key(RANKS, False, "Learn in bfloat16 where it is safe; for GPUs.")
    xla: bool | None = _key(RANKS, None, "Compile TensorFlow's update with XLA. Unset: by model.")

    n_episodes: Count | None = _key(STOP, None, "Stop after this many episodes, over all actors.")
    total_steps: Count | None = _key(STOP, None, "Stop after this many env steps, over all actors.")
    target_return: Number | None = _key(
        STOP, None, "Stop when two batches of evaluation episodes in a row average this much."
    )
    time_limit: Positive | None = _key(
        STOP, None, "Stop after this many seconds of training, counted from each start or resume."
    )
    n_steps: Count | None = _key(STOP, None, "Cap on an episode's steps; reaching it truncates.")
    eval_episodes: CountOrZero = _key(STOP, 10, "Greedy episodes per evaluation; 0 turns it off.")
    eval_interval: Count = _key(STOP, 2500, "Env steps between evaluations.")
    eval_max_steps: Count = _key(
        STOP, 30_000, "Cap on an evaluation episode's steps, for an env that never ends."
    )

    model_type: Annotated[str, *one_of("MLP", "LSTM", "GRU", "Attention", or_code=True)] = _key(
        MODEL, "MLP", "The memory core: MLP (none), LSTM, GRU, Attention or path/file.py:name."
    )
    dense: Widths = _key(MODEL, (64, 64), "Widths of the dense layers before the core.")
    lstm_layers: Widths = _key(MODEL, (64,), "Widths of the core's layers, whatever its type.")
    head_dense: Widths = _key(MODEL, (), "Widths of the dense layers after the core.")
    activation: Annotated[str, *one_of("relu", "tanh", "elu", "sigmoid", "linear")] = _key(
        MODEL, "relu", "Of the dense layers: relu, tanh, elu, sigmoid or linear."
    )
    memory_length: Count = _key(MODEL, 48, "How many past steps an attention layer sees.")
    attention_heads: Count = _key(MODEL, 4, "Heads of an attention layer.")
    window_layers: Widths = _key(
        MODEL, (), "Widths of LSTMs run down the rows (time steps) of a 2-D observation."
    )
    conv_layers: ConvLayers | None = _key(
        MODEL, None, "[[filters, kernel, stride], ...] for images. Unset: by size. []: flatten."
    )
    image_channels: Annotated[str, *one_of("auto", "first", "last")] = _key(
        MODEL, "auto", "first or last. auto: beside two equal sides, else at the shorter end."
    )
    custom_model: Code | None = _key(
        MODEL, None, "Your own encoder: file.py:function or module:function."
    )
    custom_model_config: Keywords = _key(MODEL, {}, "Keyword arguments for custom_model.")
    use_prev_action: bool = _key(MODEL, False, "Give the core the previous action.")
    use_prev_reward: bool = _key(MODEL, False, "Give the core the previous reward.")
    layer_norm: bool = _key(MODEL, True, "Layer norm in each dense layer, before the activation.")
    batch_norm: bool = _key(MODEL, False, "Batch norm after each dense layer and core layer.")
    dropout: FractionBelowOne = _key(MODEL, 0.0, "Dropout after each dense layer and core layer.")

    gamma: Fraction = _key(LEARNING, 0.99, "The discount per step.")
    learning_rate: Positive = _key(LEARNING, 1e-3, "Adam's step size.")
    adam_epsilon: Positive = _key(LEARNING, 1e-7, "Gradients below this size take smaller steps.")
    max_grad_norm: Positive = _key(LEARNING, 10.0, "Gradients are clipped to this global norm.")
    batch_size: Count = _key(
        LEARNING, 64, "Per update: steps, or for Q-learning with memory, sequences."
    )
    trajectory_length: Count = _key(LEARNING, 16, "Steps of a sequence that are learned from.")
    weight_averaging: CountOrZero = _key(
        LEARNING, 500, "Evaluate and save the mean weights of about this many updates; 0: the last."
    )
    normalize_observations: bool = _key(
        LEARNING, True, "Standardise Box observations by running statistics."
    )
    normalize_rewards: bool = _key(
        LEARNING, True, "Scale rewards so that the non-zero ones have the size reward_size."
    )
    reward_size: Positive = _key(LEARNING, 0.3, "Root mean square of the scaled non-zero rewards.")

    buffer: Annotated[
        str, *one_of("ReplayBuffer", "PrioritizedReplayBuffer", "TrajectoryBuffer")
    ] = _key(
        Q_LEARNING,
        "PrioritizedReplayBuffer",
        "ReplayBuffer samples uniformly; PrioritizedReplayBuffer and TrajectoryBuffer by priority.",
    )
    buffer_capacity: Count = _key(Q_LEARNING, 100_000, "Env steps kept in replay.")
    min_replay_size: CountOrZero = _key(Q_LEARNING, 1000, "Random env steps before learning.")
    updates_per_step: Positive = _key(Q_LEARNING, 0.5, "Updates per env step, at any rank count.")
    update_block: Count = _key(Q_LEARNING, 32, "Updates fused into one compiled call.")
    prefetch: bool | None = _key(
        Q_LEARNING, None, "Sample the next batches during an update. Unset: on a GPU."
    )
    return_steps: Count = _key(Q_LEARNING, 5, "The n of n-step returns.")
    double_q: bool = _key(Q_LEARNING, True, "The online network picks the bootstrap action.")
    dueling: bool = _key(Q_LEARNING, True, "Separate heads for state value and advantages.")
    huber_delta: Positive = _key(Q_LEARNING, 1.0, "TD error beyond which the loss is linear.")
    value_rescaling: bool = _key(Q_LEARNING, False, "Learn h(Q), a signed square root of Q.")
    advantage_learning: FractionBelowOne = _key(
        Q_LEARNING, 0.5, "Widens the gap from the best action to the others by 1 / (1 - this)."
    )
    target_update_interval: Count = _key(Q_LEARNING, 100, "Updates between target updates.")
    tau: FractionAboveZero = _key(Q_LEARNING, 1.0, "Online share in a target update; 1 copies.")
    burn_in: CountOrZero = _key(Q_LEARNING, 8, "Steps before a sequence that only warm the state.")
    trajectory_overlap: FractionBelowOne = _key(
        Q_LEARNING, 0.5, "Share of a sequence's steps that the next one repeats."
    )
    priority_exponent: Fraction = _key(Q_LEARNING, 0.6, "Sampling follows priority to this power.")
    importance_exponent: Fraction = _key(Q_LEARNING, 0.5, "1 undoes all of priority's bias.")
    priority_max_share: Fraction = _key(
        Q_LEARNING, 0.9, "A sequence's priority: this much of its largest error, the rest mean."
    )
    epsilon_schedule: Annotated[str, *one_of("linear", "exponential", "hyperbolic", "ladder")] = (
        _key(
            Q_LEARNING,
            "linear",
            "linear, exponential or hyperbolic decay, or a ladder of one rate per env.",
        )
    )
    epsilon: Fraction = _key(
        Q_LEARNING, 1.0, "Chance of a random action at first, or at the ladder's top."
    )
    epsilon_min: Fraction = _key(Q_LEARNING, 0.05, "Where the decay ends.")
    epsilon_decay_steps: Count = _key(Q_LEARNING, 10_000, "Env steps that the decay takes.")

    rollout_length: Count = _key(ACTOR_CRITIC, 16, "Steps per env between sends.")
    gae_lambda: Fraction = _key(ACTOR_CRITIC, 0.95, "The lambda of GAE (PPO) or V-trace (A3C).")
    entropy_coefficient: NonNegative = _key(ACTOR_CRITIC, 0.01, "Weight of the entropy bonus.")
    value_coefficient: NonNegative = _key(ACTOR_CRITIC, 0.5, "Weight of the value loss.")
    epochs: Count = _key(ACTOR_CRITIC, 10, "PPO's passes over each batch of rollouts.")
    clip_range: Positive = _key(ACTOR_CRITIC, 0.2, "PPO clips the probability ratio to 1 +- this.")

    @property
    def has_memory(self) -> bool:
        return self.model_type != "MLP"


def may_be_unset(key: str) -> bool:
    return type(None) in get_args(Settings.model_fields[key].annotation)


def group_of(key: str) -> str:
    extra = Settings.model_fields[key].json_schema_extra
    assert isinstance(extra, dict)
    return str(extra["group"])
