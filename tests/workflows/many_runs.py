"""Run under mpiexec with a JSON file of named settings: trains each in turn, on the same ranks."""

import json
import sys
from pathlib import Path

import exarl_lite

plan = Path(sys.argv[1])
for name, settings in json.loads(plan.read_text()).items():
    result = exarl_lite.train(**settings, output_dir=plan.parent / name, quiet=True)
    assert (result.run_dir / "summary.json").is_file()  # on every rank
