# Sourced by each check: the project's Python, a scratch folder, and a way to judge a run.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=$root/.venv/bin/python
work=$(mktemp -d)
cd "$work"

need() {
  for program in "${@:2}"; do
    command -v "$program" >/dev/null || { echo "Error: $program is needed: $1" >&2; exit 2; }
  done
}

# Usage: expect RUN CONDITION, where the condition is Python over the keys of summary.json.
expect() {
  "$python" -c '
import json, sys
summary = json.load(open(sys.argv[1] + "/summary.json"))
sys.exit(0 if eval(sys.argv[2], dict(summary)) else f"FAILED: {sys.argv[2]}, in {summary}")' "$@"
  echo "ok: $2"
}
