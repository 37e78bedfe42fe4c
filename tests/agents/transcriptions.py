"""The papers' losses in plain float64 NumPy, one step at a time. Nothing here imports the package.

`w` maps the names of a network's weights to their values. Each loss takes the weights that it is
differentiated by apart from those that only make its targets, so that finite differences in the
first give the gradient that the paper means.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

UNITS = 4


@dataclass
class Step:
    """What was seen at a step and, unless it is an episode's last observation, what came of it."""

    observation: np.ndarray
    legal: np.ndarray
    previous: "Step | None"
    following: "Step | None" = None
    action: np.ndarray | None = None
    reward: float = 0.0
    terminal: bool = False

    def history(self):
        return [*(self.previous.history() if self.previous else ()), self]

    def future(self, count):
        """This step and up to `count` more."""
        return [self, *(self.following.future(count - 1) if count and self.following else ())]


def steps_of(rollouts):
    """For each env, the steps at which it acted, linked into episodes."""
    rows = [[] for _ in rollouts[0].reward]
    now = [None] * len(rows)
    for rollout in rollouts:
        finals = iter(range(len(rollout.final_steps.episode_start)))
        for env, t in np.ndindex(rollout.reward.shape):
            step = now[env] or _seen(rollout.steps, (env, t), None)
            step.action, step.reward = rollout.action[env, t], float(rollout.reward[env, t])
            if rollout.terminated[env, t] or rollout.truncated[env, t]:
                step.following, now[env] = _seen(rollout.final_steps, next(finals), step), None
                step.following.terminal = bool(rollout.terminated[env, t])
            else:
                step.following = now[env] = _seen(rollout.steps, (env, t + 1), step)
            rows[env].append(step)
    return rows


def _seen(steps, index, previous):
    return Step(steps.observation[0][index].astype(float), steps.action_mask[index], previous)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def unroll(w, steps, state=None, reward_unit=None, box=0):
    """Each step's features, and the last state. A tanh layer, then an LSTM if `w` has one.

    With a `reward_unit`, the previous action and reward join the LSTM's input. With `box`, the
    previous action alone does, which has so many dimensions.
    """
    features = []
    for step in steps:
        x = np.tanh(step.observation @ w["dense_0/kernel"] + w["dense_0/bias"])
        if reward_unit is not None:
            extra = np.zeros(len(step.legal) + 1)
            if step.previous:
                extra[step.previous.action[0]], extra[-1] = 1, step.previous.reward * reward_unit
            x = np.concatenate([x, extra])
        if box:
            x = np.concatenate([x, step.previous.action if step.previous else np.zeros(box)])
        if "lstm_0/kernel" in w:
            h, c = state if state and step.previous else (np.zeros(UNITS), np.zeros(UNITS))
            z = x @ w["lstm_0/kernel"] + h @ w["lstm_0/recurrent_kernel"] + w["lstm_0/bias"]
            into, forget, new, out = np.split(z, 4)
            c = sigmoid(forget) * c + sigmoid(into) * np.tanh(new)
            x = sigmoid(out) * np.tanh(c)
            state = x, c
        features.append(x)
    return features, state


def head(w, name, x):
    return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]


def h(x):
    return np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + 1e-3 * x


def h_inverse(y):
    return np.sign(y) * (((np.sqrt(1 + 4e-3 * (abs(y) + 1 + 1e-3)) - 1) / 2e-3) ** 2 - 1)


def q_errors(first, w, online, target, actor, s, reward_rms):
    """The TD errors of the sequence that begins at `first` (Kapturowski et al., 2019, 2.3 and 3).

    Dueling is Wang et al.'s equation 9, and the action gap Bellemare et al.'s advantage learning.
    """
    length, burn_in = (s.trajectory_length, s.burn_in) if s.model_type == "LSTM" else (1, 0)
    units = (1.0, 1 / reward_rms) if s.use_prev_reward else (None, None)  # the actor's, and now
    past = first.history()[:-1]
    forgotten = max(0, len(past) - burn_in)
    stored = unroll(actor, past[:forgotten], None, units[0])[1]
    steps = first.future(length + s.return_steps - 1)

    def q_values(weights, warmed_by):
        state = unroll(warmed_by, past[forgotten:], stored, units[1])[1]
        features = unroll(weights, steps, state, units[1])[0]
        advantages = [head(weights, "advantage", x) for x in features]
        values = [head(weights, "state_value", x) for x in features]
        return [v + a - a.mean() for v, a in zip(values, advantages, strict=True)]

    q, q_online, q_target = q_values(w, online), q_values(online, online), q_values(target, target)
    squash, stretch = (h, h_inverse) if s.value_rescaling else (float, float)
    errors = []
    for t in range(min(length, len(steps) - 1)):
        n, action = min(s.return_steps, len(steps) - 1 - t), steps[t].action[0]
        paid = sum(s.gamma**k * steps[t + k].reward for k in range(n)) * s.reward_size / reward_rms
        best = np.where(steps[t + n].legal, q_online[t + n], -np.inf).argmax()
        later = 0 if steps[t + n].terminal else s.gamma**n * stretch(q_target[t + n][best])
        gap = q_target[t][steps[t].legal].max() - q_target[t][action]
        errors.append(squash(paid + later) - s.advantage_learning * gap - q[t][action])
    return np.array(errors)


def q_loss(errors, chances, s):
    """Huber's loss under Schaul et al.'s importance weights, over the steps of all sequences."""
    weights = np.asarray(chances) ** -s.importance_exponent
    total = 0.0
    for weight, size in zip(weights / weights.max(), map(abs, errors), strict=True):
        inner = np.minimum(size, s.huber_delta)
        total += weight * (inner**2 / 2 + s.huber_delta * (size - inner)).sum()
    return total / sum(map(len, errors))


def priority(errors, s):
    return (
        s.priority_max_share * abs(errors).max() + (1 - s.priority_max_share) * abs(errors).mean()
    )


def policy_and_value(w, x, step):
    """The log-probability of the step's action, the entropy, and the value."""
    value = head(w, "value", x)[0]
    if step.action is None:
        return None, None, value
    if "log_std/value" in w:
        variance = np.exp(2 * w["log_std/value"])
        distance = step.action - head(w, "mean", x)
        density = np.exp(-(distance**2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)
        return np.log(density).sum(), np.log(2 * np.pi * np.e * variance).sum() / 2, value
    odds = np.exp(head(w, "logits", x)) * step.legal
    p = odds / odds.sum()
    return np.log(p[step.action[0]]), -(p[step.legal] * np.log(p[step.legal])).sum(), value


def along(row, w, actor, length):
    """One env's rollout, cut into sequences that each start from the state that the actor had."""
    terms = []
    for start in range(0, len(row), length):
        piece = row[start : start + length]
        features, state = unroll(w, piece, unroll(actor, piece[0].history()[:-1])[1])
        terms += [policy_and_value(w, x, step) for x, step in zip(features, piece, strict=True)]
    log_prob, entropy, value = map(np.array, zip(*terms, strict=True))
    bootstrap = head(w, "value", unroll(w, [row[-1].following], state)[0][0])[0]
    return SimpleNamespace(log_prob=log_prob, entropy=entropy, value=value, bootstrap=bootstrap)


def _td_errors(row, now, actor, s, reward_rms, ended):
    """A cut-off episode bootstraps from the actor's value of its last observation."""
    errors = []
    for t, step in enumerate(row):
        if step.following.terminal:
            later = 0
        elif ended[t]:
            later = head(actor, "value", unroll(actor, step.following.history())[0][-1])[0]
        else:
            later = now.value[t + 1] if t + 1 < len(row) else now.bootstrap
        errors.append(step.reward * s.reward_size / reward_rms + s.gamma * later - now.value[t])
    return np.array(errors)


def _rest_of_episode(t, ended):
    stop = next((k for k in range(t, len(ended)) if ended[k]), len(ended) - 1)
    return range(t, stop + 1)


def a3c_loss(rows, ended, w, online, actor, s, reward_rms):
    """Espeholt et al. (2018): equation 1 with remark 2's lambda, and section 4.2's three terms."""
    losses = []
    for row, ends in zip(rows, ended, strict=True):
        learned, now, then = (along(row, x, actor, len(row)) for x in (w, online, actor))
        rho = np.minimum(1, np.exp(now.log_prob - then.log_prob))
        delta, c = _td_errors(row, now, actor, s, reward_rms, ends), s.gae_lambda * rho
        v = now.value.copy()
        for t in range(len(row)):
            for k in _rest_of_episode(t, ends):
                v[t] += s.gamma ** (k - t) * np.prod(c[t:k]) * rho[k] * delta[k]
        lead = np.append((v - now.value)[1:], 0) * ~ends  # of the next target over the next value
        advantage = rho * (delta + s.gamma * s.gae_lambda * lead)
        losses.append(_total(learned.log_prob * advantage, learned, v, s))
    return np.mean(losses)


def ppo_loss(rows, ended, w, start, actor, s, reward_rms):
    """Schulman et al. (2017), equations 7, 9 and 11, with Hilton et al.'s (2022) decoupling.

    `start` is the weights at the round's start. Also returns each step's ratio and staleness.
    """
    length = s.trajectory_length if s.model_type == "LSTM" else 1
    advantages, ratios, stalenesses, runs = [], [], [], []
    for row, ends in zip(rows, ended, strict=True):
        learned, proximal, then = (along(row, x, actor, length) for x in (w, start, actor))
        delta, decay = _td_errors(row, proximal, actor, s, reward_rms, ends), s.gamma * s.gae_lambda
        gae = [
            sum(decay ** (k - t) * delta[k] for k in _rest_of_episode(t, ends))
            for t in range(len(row))
        ]
        advantages.append(gae)
        ratios.append(np.exp(learned.log_prob - proximal.log_prob))
        stalenesses.append(np.exp(proximal.log_prob - then.log_prob))
        runs.append((learned, proximal.value + gae))
    advantage, ratio, staleness = map(np.array, (advantages, ratios, stalenesses))
    advantage = (advantage - advantage.mean()) / advantage.std()
    clipped = np.clip(ratio, 1 - s.clip_range, 1 + s.clip_range)
    objective = np.minimum(staleness, 2) * np.minimum(ratio * advantage, clipped * advantage)
    losses = [_total(gain, *run, s) for gain, run in zip(objective, runs, strict=True)]
    return np.mean(losses), ratio, staleness


def _total(objective, learned, value_target, s):
    value_loss = (value_target - learned.value) ** 2
    return -objective + s.value_coefficient * value_loss - s.entropy_coefficient * learned.entropy


class Replayed:
    """The sequence that begins at `first`, for an actor and its critics.

    `collector` has the weights that acted. Only an actor has a stored state; a critic starts its
    burn-in from zero. `noise` stands for every draw from a standard normal.
    """

    def __init__(self, first, collector, s, reward_rms, noise):
        length, burn_in = (s.trajectory_length, s.burn_in) if s.model_type == "LSTM" else (1, 0)
        self.s, self.noise, self.reward_unit = s, noise, s.reward_size / reward_rms
        self.box = len(noise) * s.use_prev_action
        past = first.history()[:-1]
        forgotten = max(0, len(past) - burn_in)
        self.stored = unroll(collector, past[:forgotten], box=self.box)[1]
        self.burn_in, self.steps = past[forgotten:], first.future(length + s.return_steps - 1)
        self.learned = range(min(length, len(self.steps) - 1))

    def _features(self, w, t, warmed_by, state):
        state = unroll(warmed_by or w, self.burn_in, state, box=self.box)[1]
        return unroll(w, self.steps[: t + 1], state, box=self.box)[0][-1]

    def policy(self, w, t, name, warmed_by=None):
        return head(w, name, self._features(w, t, warmed_by, self.stored))

    def _critics(self, w, t, action, warmed_by):
        x = self.steps[t].observation
        if "lstm_0/kernel" in w:
            x = np.concatenate([0.3 * self._features(w, t, warmed_by, None), x])
        critics = [f"q{index + 1}" for index in range(self.s.critics)]
        hidden = [np.tanh(head(w, f"{q}_dense_0", np.concatenate([x, action]))) for q in critics]
        return np.array([head(w, q, x) for q, x in zip(critics, hidden, strict=True)])

    def _bins(self):
        """Their values, and each one's probability before any learning, up to a factor."""
        half = np.geomspace(0.03, 500.03, self.s.value_bins // 2 + 1) - 0.03
        values = np.concatenate([-half[:0:-1], half])
        return values * self.s.reward_size, 1 / (abs(values) + 0.03)

    def _shares(self, w, t, action, warmed_by):
        odds = np.exp(self._critics(w, t, action, warmed_by)) * self._bins()[1]
        return odds / odds.sum(axis=1, keepdims=True)

    def values(self, w, t, action, warmed_by=None):
        if self.s.value_bins == 1:
            return self._critics(w, t, action, warmed_by)[:, 0]
        return self._shares(w, t, action, warmed_by) @ self._bins()[0]

    def objective(self, w, t, action):
        value, size = self.values(w, t, action).mean(), self.s.reward_size
        if self.s.value_bins == 1:
            return value
        return 2 * size * np.sign(value) * (np.sqrt(1 + abs(value) / (0.3 * size)) - 1)

    def sample(self, w, t, warmed_by=None):
        """Haarnoja et al. (2018), equation 26."""
        mean, log_std = (self.policy(w, t, name, warmed_by) for name in ("mean", "log_std"))
        log_std = np.clip(log_std, -10, 2)
        u = mean + np.exp(log_std) * self.noise
        density = np.exp(-(self.noise**2) / 2) / np.sqrt(2 * np.pi) / np.exp(log_std)
        return np.tanh(u), np.log(density * np.cosh(u) ** 2).sum()

    def critic_loss(self, w, t, critic, value_at, bonus_at=lambda _: 0):
        s, n = self.s, min(self.s.return_steps, len(self.steps) - 1 - t)
        paid = sum(s.gamma**k * self.steps[t + k].reward for k in range(n)) * self.reward_unit
        discount = 0 if self.steps[t + n].terminal else s.gamma**n
        later = discount and discount * value_at(t + n)
        taken = w, t, self.steps[t].action, critic
        if s.value_bins == 1:
            bonus = sum(s.gamma**k * bonus_at(t + k) for k in range(1, n))
            return np.mean((paid + bonus + later - self.values(*taken)) ** 2)
        # Bins count from the value of the usual reward, if that is clearly positive.
        usual, learned = (3 * s.reward_size * x["usual_reward/value"][0] for x in (critic, w))
        size = s.reward_size
        counted = (
            usual if usual > 0.2 * size else np.interp(usual / size, [0.1, 0.2], [0, 0.2]) * size
        )
        target = paid + later - (1 - discount) * counted / (1 - s.gamma)
        to_median = abs(paid / sum(s.gamma**k for k in range(s.return_steps)) - learned)
        # Hafner et al. (2023), the two-hot loss.
        wanted = [np.interp(target, self._bins()[0], row) for row in np.eye(s.value_bins)]
        return to_median - np.mean(np.log(self._shares(*taken)) @ wanted)


def sac_losses(before, after, s):
    """Haarnoja et al. (2018), equations 5, 9 and 18. By network: (weights, sequence, t) -> loss.

    `before` and `after` hold each network's weights on either side of the update.
    """
    alpha = s.temperature * np.exp(before["temperature"]["log_factor/value"][0])

    def critic(w, x, t):
        def soft_value(later):
            action, log_prob = x.sample(before["actor"], later)
            bonus = -alpha * log_prob if s.value_bins == 1 else 0
            return x.values(before["critic target"], later, action).min() + bonus

        def entropy_bonus(passed):  # equation 3, unrolled over the steps of the return
            return -alpha * x.sample(before["actor"], passed)[1]

        return x.critic_loss(w, t, before["critic"], soft_value, entropy_bonus)

    def actor(w, x, t):
        action, log_prob = x.sample(w, t, before["actor"])
        return alpha * log_prob - x.objective(after["critic"], t, action)

    def temperature(w, x, t):
        entropy, target = -x.sample(after["actor"], t)[1], -len(x.noise) / 2
        return w["log_factor/value"][0] * (entropy - target)

    return {"critic": critic, "actor": actor, "temperature": temperature}


def td3_losses(before, after, s):
    """Fujimoto et al. (2018), algorithm 1, with a cost on means that saturate the tanh."""

    def critic(w, x, t):
        def smoothed_value(later):
            noise = np.clip(s.target_noise * x.noise, -s.target_noise_clip, s.target_noise_clip)
            action = np.tanh(x.policy(before["actor target"], later, "mean")) + noise
            return x.values(before["critic target"], later, np.clip(action, -1, 1)).min()

        return x.critic_loss(w, t, before["critic"], smoothed_value)

    def actor(w, x, t):
        mean = x.policy(w, t, "mean", before["actor"])
        saturation = (np.maximum(abs(mean) - 2.5, 0) ** 2).sum() / 1000
        return saturation - x.objective(after["critic"], t, np.tanh(mean))

    return {"critic": critic, "actor": actor}
