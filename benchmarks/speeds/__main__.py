"""Measures speed and memory, and rewrites the tables in the docs. Run nothing else meanwhile."""

import argparse
import subprocess
import sys

PARTS = (
    "delays",
    "throughput",
    "time_to_learn",
    "matmul",
    "episode_length",
    "scaling",
    "native",
    "replay",
    "long_run",
    "forecasts",
    "log_reading",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
parts = parser.parse_args().parts or PARTS
if unknown := set(parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}")
for part in parts:  # a process each, as some pin themselves to one core
    subprocess.run([sys.executable, "-m", f"benchmarks.speeds.{part}"], check=True)
