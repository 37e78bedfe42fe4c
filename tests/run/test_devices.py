from types import SimpleNamespace

import pytest

from exarl_lite.run.devices import gpu_for
from exarl_lite.run.output import summary_file
from tests.support import BRIEF, python


@pytest.mark.parametrize(
    ("variables", "num_gpus", "expected"),
    [
        ({}, None, ["0", "1", "2", "0"]),
        ({}, 2, ["0", "1", "0", "1"]),
        ({}, 0, [None] * 4),
        ({"CUDA_VISIBLE_DEVICES": "5,GPU-ab"}, None, ["5", "GPU-ab", "5", "GPU-ab"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, 1, [None] * 4),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,1"}, None, ["0"] * 4),
    ],
)
def test_each_learner_of_a_node_takes_one_of_its_gpus(tmp_path, variables, num_gpus, expected):
    for name in ("nvidia0", "nvidia1", "nvidia7", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    assert [gpu_for(rank, num_gpus, variables, tmp_path) for rank in range(4)] == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ROCR_VISIBLE_DEVICES": "4,6"}, ["0", "1", "0"]),
        ({"ROCR_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "1,2"}, ["1"] * 3),
        ({"ROCR_VISIBLE_DEVICES": ""}, [None] * 3),
    ],
)
def test_amd_gpus_are_counted_within_rocrs_list(tmp_path, variables, expected):
    assert [gpu_for(rank, None, variables, tmp_path) for rank in range(3)] == expected


@pytest.mark.slow
def test_num_gpus_0_holds_when_jax_was_imported_first(tmp_path):
    code = (
        "import jax, exarl_lite; exarl_lite.train(backend='jax', num_gpus=0, total_steps=1)\n"
        "assert jax.config.jax_platforms == 'cpu'"
    )
    done = python("-c", code, cwd=tmp_path, env={"KERAS_BACKEND": "jax"})
    assert done.returncode == 0, done.stderr


def test_asking_for_a_gpu_that_is_not_there_is_said(train, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("exarl_lite.backend.interface.gpu_name", lambda: None)
    train(**BRIEF | {"total_steps": 1}, num_gpus=1)
    assert "num_gpus is 1, but this machine has no GPU" in capsys.readouterr().err


@pytest.mark.parametrize(("platform", "reported"), [("darwin", 300 << 20), ("freebsd", 300 << 10)])
def test_peak_memory_without_proc_is_in_megabytes(monkeypatch, tmp_path, platform, reported):
    """getrusage(2) gives bytes on macOS, and kilobytes elsewhere."""
    monkeypatch.setattr(summary_file, "Path", lambda _: tmp_path / "absent")
    monkeypatch.setattr("sys.platform", platform)
    monkeypatch.setattr("resource.getrusage", lambda _: SimpleNamespace(ru_maxrss=reported))
    assert summary_file.peak_memory_mb() == 300
