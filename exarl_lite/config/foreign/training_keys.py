"""The training keys of Stable-Baselines3, its Zoo, RLlib and CleanRL.

A key that means the same as one of ours is translated. For the others, an error says what to use.
"""

from __future__ import annotations

from exarl_lite.config.entries import Entries, rename, word_of
from exarl_lite.errors import UsageError

_SAME_MEANING = {
    "total_steps": ("n_timesteps", "total_timesteps", "timesteps_total"),
    "env": ("env_id",),
    "env_kwargs": ("env_config",),
    "n_steps": ("max_episode_steps", "horizon"),
    "envs_per_actor": ("n_envs", "num_envs", "num_envs_per_worker", "num_envs_per_env_runner"),
    "eval_episodes": ("n_eval_episodes",),
    "learning_rate": ("lr", "policy_lr"),
    "max_grad_norm": ("grad_clip",),
    "batch_size": ("minibatch_size", "sgd_minibatch_size"),
    "buffer_capacity": ("buffer_size",),
    "min_replay_size": ("learning_starts", "num_steps_sampled_before_learning_starts"),
    "epsilon": ("exploration_initial_eps", "start_e"),
    "epsilon_min": ("exploration_final_eps", "end_e"),
    "rollout_length": ("rollout_fragment_length",),
    "epochs": ("n_epochs", "num_epochs", "num_sgd_iter", "update_epochs"),
    "gae_lambda": ("lambda", "lambda_"),
    "clip_range": ("clip_param", "clip_coef"),
    "entropy_coefficient": ("ent_coef", "entropy_coeff"),
    "value_coefficient": ("vf_coef", "vf_loss_coeff"),
    "dense": ("net_arch",),
    "head_dense": ("head_fcnet_hiddens",),
    "lstm_layers": ("lstm_hidden_size",),
    "critics": ("n_critics",),
    "critic_learning_rate": ("q_lr", "qf_learning_rate"),
    "policy_delay": ("policy_frequency",),
    "target_noise": ("target_policy_noise", "policy_noise"),
    "target_noise_clip": ("noise_clip",),
    "action_noise": ("noise_std", "exploration_noise"),
    "learn_temperature": ("autotune",),
}
RENAMED = {theirs: ours for ours, keys in _SAME_MEANING.items() for theirs in keys}
_INSTEAD = {
    "Start more ranks, as in mpiexec -n 5 for a learner and four actors; see also envs_per_actor": (
        *("num_workers", "num_env_runners", "num_rollout_workers"),
    ),
    "Use learner_procs, which counts the first learner too": ("num_learners",),
    "Use updates_per_step, which is gradient_steps / (train_freq x n_envs)": (
        *("train_freq", "gradient_steps", "train_frequency", "training_intensity"),
    ),
    "Use target_update_interval, which counts updates and not env steps": (
        *("target_network_update_freq", "target_network_frequency"),
    ),
    "Use epsilon_decay_steps, which counts env steps": (
        "exploration_fraction",
        "epsilon_timesteps",
    ),
    "Use epsilon, epsilon_min and epsilon_decay_steps": ("exploration_config",),
    "Use buffer, buffer_capacity and priority_exponent": (
        *("replay_buffer_config", "replay_buffer_class", "replay_buffer_kwargs"),
        *("prioritized_replay", "prioritized_replay_alpha"),
    ),
    "Use batch_size for replay. A round has actors x envs_per_actor x rollout_length steps": (
        *("train_batch_size", "train_batch_size_per_learner", "num_minibatches"),
    ),
    "Use return_steps for n-step returns, rollout_length for rollouts, or n_steps for episodes": (
        *("n_step", "num_steps"),
    ),
    "Use eval_interval, which counts env steps, and eval_episodes": (
        *("eval_freq", "evaluation_interval", "evaluation_duration"),
    ),
    "Use checkpoint_interval, which counts seconds": ("save_freq", "checkpoint_freq"),
    "Use model_type for memory; the encoder follows the observation space": ("policy",),
    "Give dense, head_dense, lstm_layers and activation as settings of their own": (
        *("policy_kwargs", "model_config"),
    ),
    "Use activation, with a name such as tanh": (
        *("activation_fn", "head_fcnet_activation", "post_fcnet_activation"),
    ),
    "Use lstm_layers, with a width for each layer": (
        *("n_lstm_layers", "attention_num_transformer_units"),
    ),
    "Use memory_length": ("attention_memory_inference", "attention_memory_training"),
    "Use conv_layers, as [[filters, kernel, stride], ...]; they are square and have no padding": (
        "conv_filters",
    ),
    "Use normalize_observations and normalize_rewards, which are on by default": (
        *("normalize", "norm_obs", "norm_reward", "observation_filter"),
    ),
    "Use env_wrappers, with each as module:Class": ("env_wrapper",),
    "Use model_type LSTM, or Gymnasium's FrameStackObservation in env_wrappers": ("frame_stack",),
    "Use num_gpus": ("device", "cuda", "num_gpus_per_learner"),
    "Use output_dir; TensorBoard's files go in the run's folder": ("tensorboard_log",),
    "Use initial_noise, the first standard deviation of the noise on Box actions": (
        *("log_std_init", "free_log_std"),
    ),
    "Use noise_correlation, with SAC or TD3": ("use_sde", "sde_sample_freq", "noise_type"),
    "Use temperature, which weighs entropy beside scaled rewards, and learn_temperature": (
        *("alpha", "initial_alpha"),
    ),
    "Use learning_rate_schedule": ("lr_schedule", "anneal_lr"),
    "Remove it: nothing here does that": (
        *("clip_range_vf", "vf_clip_param", "target_kl", "kl_coeff", "kl_target"),
        *("normalize_advantage", "ortho_init", "vf_share_layers", "use_rms_prop"),
        *("noisy", "num_atoms", "optimize_memory_usage", "batch_mode"),
    ),
}
REFUSED = {theirs: advice for advice, keys in _INSTEAD.items() for theirs in keys}

_MAY_BE_AUTO = ("ent_coef", "target_entropy")  # "auto" asks for what happens here by default

KEYS = (*RENAMED, *REFUSED)


def translate(entries: Entries) -> None:
    for key in list(entries):
        if key in REFUSED:
            raise UsageError(f"{entries[key].spelling} is another library's key. {REFUSED[key]}.")
        if key in _MAY_BE_AUTO and (word := word_of(entries[key])).startswith("auto"):
            if word != "auto":
                raise UsageError(f"{key} can be auto or a number. For its start, use temperature.")
            del entries[key]
    rename(entries, RENAMED)
