"""Replay's memory beside the raw bytes of its steps, and its sampling time as it grows."""

from __future__ import annotations

import itertools
import time
from statistics import median
from typing import Any

from benchmarks.reporting import pin_to_one_core, publish, spread, table, verdict
from benchmarks.speeds.parts import learner_and_rollouts, replay_of

KINDS = {
    "DQN, uniform": {"buffer": "ReplayBuffer"},
    "DQN, prioritized": {},
    "R2D2": {"agent": "R2D2"},
    "R2D2 with attention": {"agent": "R2D2", "model_type": "Attention"},
}
RAW_STEP = 4 * 4 + 8 + 4 + 2  # CartPole's float32 observation and int64 action; a reward; two flags
ROUNDS = 15


def full_learner(capacity: int, given: dict[str, Any]) -> tuple[Any, float]:
    """Also returns the bytes of state that replay must keep per step."""
    learner, rollouts = learner_and_rollouts(50, buffer_capacity=capacity, **given)
    for rollout in itertools.cycle(rollouts):
        if replay_of(learner).buffer.store.written > capacity:
            break
        replay_of(learner).buffer.add(0, rollout)
    stride = learner.settings.trajectory_length * (1 - learner.settings.trajectory_overlap)
    return learner, rollouts[0].state.shape[1] * 4 / stride * any(len(b.state) for b in rollouts)


def seconds_to_sample(learner: Any) -> float:
    s, started = learner.settings, time.perf_counter()
    for _ in range(20):
        batch, keys = replay_of(learner).buffer.sample(s.update_block, s.batch_size)
        replay_of(learner).buffer.prioritize(keys, batch.weight)
    return time.perf_counter() - started


def main() -> None:
    pin_to_one_core()
    rows = []
    for name, given in KINDS.items():
        (small, _), (large, state) = (full_learner(size, given) for size in (10**5, 10**6))
        ratios = [seconds_to_sample(large) / seconds_to_sample(small) for _ in range(ROUNDS)]
        held, raw = replay_of(large).buffer.nbytes / 10**6, RAW_STEP + state
        memory = f"{held:.1f} / {raw:.0f} = **{held / raw:.2f}**"
        rows.append((name, memory, spread(ratios, ".2f")))
        print(
            f"{name}: at most 1.3 times the raw bytes: {verdict(held / raw <= 1.3)}; sampling at "
            f"most 1.5 times as slow: {verdict(median(ratios) <= 1.5)}"
        )
    header = "", "bytes a step / raw", "sampling time, 1M / 100k"
    publish("speed.md", "replay", table(header, rows))


if __name__ == "__main__":
    main()
