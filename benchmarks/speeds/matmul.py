"""How much of a core's matmul rate a large R2D2 update reaches."""

from __future__ import annotations

import time
from statistics import median

from benchmarks.reporting import pin_to_one_core, publish, spread, verdict

BATCH, STEPS, UNITS, ROUNDS = 64, 80, 256, 9


def main() -> None:
    pin_to_one_core()
    import numpy as np  # only now, as it sizes its thread pool on import

    from benchmarks.speeds.parts import wide_r2d2

    learner, rollout = wide_r2d2(STEPS, UNITS)
    # The LSTM's products alone. Both networks run over the lookahead too, and the way back costs
    # twice the way forth. The previous action and reward add 3 inputs.
    per_step = 2 * (UNITS + 3 + UNITS) * 4 * UNITS
    flops = BATCH * per_step * (2 * (STEPS + learner.settings.return_steps) + 2 * STEPS)
    square = np.ones((1024, 1024), np.float32)
    updates, peaks = [], []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        learner.add(0, rollout)
        learner.learn()
        updates.append(flops / (time.perf_counter() - started) / 1e9)
        started = time.perf_counter()
        for _ in range(10):
            square @ square
        peaks.append(10 * 2 * 1024**3 / (time.perf_counter() - started) / 1e9)
    assert learner.updates == ROUNDS + 1
    shares = [100 * a / b for a, b in zip(updates[1:], peaks[1:], strict=True)]
    publish(
        "speed.md",
        "matmul",
        f"An update runs at {spread(updates[1:], '.0f')} GFLOP/s, and NumPy's product of two "
        f"1024 x 1024 matrices at {spread(peaks[1:], '.0f')}. That is {spread(shares, '.0f')} "
        "percent.",
    )
    print(f"At least 65 percent: {verdict(median(shares) >= 65)}")


if __name__ == "__main__":
    main()
