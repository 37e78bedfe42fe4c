"""How much of a core's matmul rate a large R2D2 update reaches."""

from __future__ import annotations

import time
from statistics import median

from benchmarks.reporting import pin_to_one_core, publish, spread, verdict

BATCH, STEPS, UNITS, ROUNDS = 64, 80, 256, 25
SIDE, PRODUCTS = 1024, 10


def main() -> None:
    pin_to_one_core()
    import numpy as np  # only now, as it sizes its thread pool on import

    from benchmarks.speeds.parts import wide_r2d2

    learner, rollout = wide_r2d2(STEPS, UNITS)
    from keras import ops  # which the learner has started

    # The LSTM's products alone. Both networks run over the lookahead too, and the way back costs
    # twice the way forth. The previous action and reward add 3 inputs.
    per_step = 2 * (UNITS + 3 + UNITS) * 4 * UNITS
    flops = BATCH * per_step * (2 * (STEPS + learner.settings.return_steps) + 2 * STEPS)
    square = np.ones((SIDE, SIDE), np.float32)
    # Either library may lack a routine for the processor at hand, and then has half its rate.
    libraries = {"NumPy": (np.matmul, square), "TensorFlow": (ops.matmul, ops.array(square))}
    updates, rates = [], {name: [] for name in libraries}
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        learner.add(0, rollout)
        learner.learn()
        updates.append(flops / (time.perf_counter() - started) / 1e9)
        for name, (multiply, matrix) in libraries.items():
            started = time.perf_counter()
            for _ in range(PRODUCTS):
                multiply(matrix, matrix)
            rates[name].append(PRODUCTS * 2 * SIDE**3 / (time.perf_counter() - started) / 1e9)
    assert learner.updates == ROUNDS + 1
    fastest = max(rates, key=lambda name: median(rates[name]))
    shares = [100 * a / b for a, b in zip(updates[1:], rates[fastest][1:], strict=True)]
    products = " and ".join(f"{spread(x[1:], '.0f')} in {name}" for name, x in rates.items())
    publish(
        "speed.md",
        "matmul",
        f"An update runs at {spread(updates[1:], '.0f')} GFLOP/s, and a product of two {SIDE} x "
        f"{SIDE} matrices at {products}. That is {spread(shares, '.0f')} percent of the faster.",
    )
    print(f"At least 65 percent: {verdict(median(shares) >= 65)}")


if __name__ == "__main__":
    main()
