import numpy as np

from exarl_lite.data.buffers.returns import n_step_sums


def n_step_returns(reward, discount, next_value, n):
    """As replay and the loss do it between them, for a sequence that stops without terminating."""
    pad = ((0, 0), (0, n - 1))
    valid = np.pad(np.ones(np.shape(reward), bool), pad)
    sums = n_step_sums(np.pad(reward, pad), np.pad(discount, pad), valid, n)
    last = np.arange(np.shape(reward)[1]) + sums.steps - 1
    return sums.reward + sums.discount * np.take_along_axis(np.array(next_value), last, axis=1)


def test_n_step_returns_by_hand():
    returns = n_step_returns([[1.0, 2, 4]], [[0.5] * 3], [[10, 20, 40]], n=2)
    # 1 + 2/2 + 20/4;  2 + 4/2 + 40/4;  and with one step left, 4 + 40/2
    assert returns.tolist() == [[7, 14, 24]]


def test_nothing_is_bootstrapped_past_a_termination():
    assert n_step_returns([[1.0, 2]], [[0.5, 0]], [[10, 99]], n=3).tolist() == [[2, 2]]


def test_n_step_returns_match_the_reference(reference):
    vector = reference["n_step_bootstrapped_returns"]
    for case in vector["cases"]:
        returns = n_step_returns(vector["r_t"], vector["discount_t"], vector["v_t"], case["n"])
        np.testing.assert_allclose(returns, case["expected"], rtol=1e-5)
