"""Tunes the heater's PI loop, with and without its feedforward, as examples/search_gains.py does.

python -m examples.fmu.search_gains
"""

import json

import exarl_lite
from examples.fmu import heater
from examples.fmu.build import HERE, build
from examples.search_gains import best_gains

GAINS, INTEGRAL_GAINS = (0.01, 0.02, 0.03), (0.0001, 0.0003)
SEARCHES = {
    "with feedforward": (heater.PI, (GAINS, INTEGRAL_GAINS, (0.25, 0.35))),
    "without": (lambda *gains: heater.PI(*gains, flow_gain=0), (GAINS, INTEGRAL_GAINS)),
}

if __name__ == "__main__":
    arguments = json.loads((HERE / "heater.json").read_text())["env_kwargs"] | {"path": build()}
    with exarl_lite.FMU(**arguments, reward_function=heater.reward) as env:
        for title, (kind, grid) in SEARCHES.items():
            gains, score = best_gains(env, kind, grid)
            print(f"{title}: gains {', '.join(f'{x:.3g}' for x in gains)}; return {score:.4g}")
