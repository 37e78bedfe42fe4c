import numpy as np

from exarl_lite.data.buffers.fresh_episodes import Pieces


def test_each_step_of_a_round_stands_in_its_rows_exactly_once():
    starts = np.cumsum([0, *np.random.default_rng(0).integers(1, 31, 12) + 1])
    valid = np.ones(starts[-1], bool)
    valid[starts[1:] - 1] = False
    fields = dict.fromkeys(Pieces._fields) | {"starts": starts, "states": {starts[3]: None}}
    rows = Pieces(**fields).rows(40)
    assert rows.shape[1] == 41 and starts[3] in rows[:, 0]
    assert (np.bincount(rows[:, :-1].ravel(), minlength=len(valid))[valid] == 1).all()
