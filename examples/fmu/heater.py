"""The reward of the water heater in heater.fmu, and the PI loop to compare a policy with."""

SET_POINT, STEP = 60.0, 5.0  # degrees C; s
USUAL_FLOW, USUAL_OPENING = 1.5, 0.47  # kg/s, and the opening that holds the set point then


def reward(observation, action, next_observation):
    error = next_observation[0] - SET_POINT  # of sensor.T
    travel = action[0] - observation[2]  # from valve.position to valve.command
    return -((error / 10) ** 2 + travel**2)


class PI:
    """A PI loop on the temperature, with feedforward from the flow.

    The gains are the best that `python -m examples.fmu.search_gains` finds.
    """

    def __init__(self, gain=0.0165, integral_gain=3.31e-5, flow_gain=0.301):
        self.gain, self.integral_gain, self.flow_gain = gain, integral_gain, flow_gain

    def reset(self):
        self.integral = 0.0

    def act(self, observation, reward):
        temperature, flow, _ = observation
        error = SET_POINT - temperature
        feedforward = USUAL_OPENING + self.flow_gain * (flow - USUAL_FLOW)
        opening = feedforward + self.gain * error + self.integral
        if 0 < opening < 1:  # against windup
            self.integral += self.integral_gain * STEP * error
        return [min(1.0, max(0.0, opening))]
