"""Runs an exported policy for one episode. It needs onnxruntime and Gymnasium, but not exarl_lite.

python -m driver export results/EXP000/RUN000 --format onnx --output policy.onnx
python examples/run_onnx.py policy.onnx CartPole-v1
"""

import sys

import gymnasium
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
env = gymnasium.make(sys.argv[2])
inputs = {x.name: x.shape[1:] for x in session.get_inputs()}
takes_doubles = any(x.type == "tensor(double)" for x in session.get_inputs())
output_names = [x.name for x in session.get_outputs()]

observation, _ = env.reset(seed=0)
# An input x that has an output next_x is part of the policy's memory. It starts at zero.
state = {
    name: np.zeros((1, *shape), np.float32)
    for name, shape in inputs.items()
    if f"next_{name}" in output_names
}
reward, total, done = 0.0, 0.0, False
while not done:
    if observation.dtype.kind == "f":
        observation = observation.astype(np.float64 if takes_doubles else np.float32)
    feed = {"observation": observation[None], **state}
    if "previous_reward" in inputs:
        feed["previous_reward"] = np.array([reward], np.float32)
    outputs = dict(zip(output_names, session.run(None, feed), strict=True))
    state = {name: outputs[f"next_{name}"] for name in state}
    observation, reward, terminated, truncated, _ = env.step(outputs["action"][0])
    total, done = total + reward, terminated or truncated
print(f"return {total:.1f}")
