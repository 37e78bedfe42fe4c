"""`scripts/slurm.sbatch` beside solvers. A script stands in for srun."""

import os
import subprocess

from tests.support import ROOT

SRUN = """#!/usr/bin/env bash
echo "srun $*"
trap 'sleep 0.2; echo saved; exit 3' USR1
sleep 0.5  # the job's script sets its trap meanwhile
kill -USR1 $PPID
for _ in $(seq 100); do sleep 0.1; done
"""


def test_the_run_keeps_to_the_first_node_and_gets_the_signal_from_the_script(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    given = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "RANKS": "3"}
    script = ROOT / "scripts" / "slurm.sbatch"
    done = subprocess.run(
        ["bash", script], cwd=tmp_path, env=os.environ | given, capture_output=True, timeout=60
    )
    assert b"--relative=0 --nodes=1 --ntasks=3" in done.stdout
    assert (done.returncode, done.stdout.split()[-1]) == (3, b"saved")
    assert "#SBATCH --signal=B:USR1" in script.read_text()


STARTS_RANK_0 = """#!/usr/bin/env bash
trap 'echo "the whole step got the signal"' USR1
JOB=$PPID SLURM_PROCID=0 "${@:2}"
"""
RANK_0 = SRUN.replace('echo "srun $*"\n', "").replace("$PPID", "$JOB")


def test_only_rank_0_gets_the_signal_as_slurm_would_pass_it_on_to_the_solvers(tmp_path):
    for name, text in {"srun": STARTS_RANK_0, "python": RANK_0}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    given = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "PYTHON": "python"}
    done = subprocess.run(
        ["bash", ROOT / "scripts" / "slurm.sbatch"],
        cwd=tmp_path,
        env=os.environ | given,
        capture_output=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout) == (3, b"saved\n")
