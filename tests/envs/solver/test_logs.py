"""What a solver prints cannot fill the disk."""

import pytest

from exarl_lite import RunError, Solver
from exarl_lite.envs.solver import logs

MB = 10**6


@pytest.mark.parametrize("stream", [1, 2])
def test_a_log_keeps_the_last_5_to_10_mb_without_a_gap(tmp_path, stream):
    with pytest.raises(RunError, match=r"\| 2999999\n  \| 3000000$"):
        Solver(["sh", "-c", f"seq 1000001 3000000 >&{stream}"], logs=tmp_path)  # 16 MB
    (log,) = tmp_path.iterdir()
    notice, _, *lines = log.read_text().splitlines()
    assert 5 * MB <= log.stat().st_size <= 10 * MB and "removed earlier output" in notice
    assert int(lines[0]) + len(lines) - 1 == 3000000


def test_restarts_leave_no_more_than_one_full_log_besides_the_last(tmp_path):
    made = []
    for restart in range(6):
        made.append(log := logs.new_log(tmp_path))
        log.write_bytes(b"." * 4 * MB + b"crash %d" % restart)
        logs.close_log(log)
    assert sum(log.stat().st_size for log in made[:-1]) <= 10 * MB
    assert [log.read_bytes()[-7:] for log in made] == [b"crash %d" % x for x in range(6)]
