# Sourced after common.sh: builds an MPI solver whose ranks note in their folder where they run.
"$root/scripts/setup-venv" mpich openmpi
mpich=$root/.venv/bin open_mpi=$root/.venv/openmpi/bin
"$mpich/mpicc" -I "$root/exarl_lite/include" "$root/tests/envs/solver/placed.c" -o with_mpich
"$open_mpi/mpicc" -I "$root/exarl_lite/include" "$root/tests/envs/solver/placed.c" -o with_open_mpi
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# Usage: write_config NAME HOSTS WORD..., where HOSTS is JSON and the words are the solver's command.
write_config() {
  local command
  command=$(printf '"%s",' "${@:3}")
  cat >"$1.json" <<JSON
{"agent": "random", "total_steps": 30, "env": "exarl_lite:Solver", "env_kwargs":
  {"command": [${command%,}], "hosts": $2, "own_folder": true, "timeout": 60}}
JSON
}

# Usage: ran_on NAME PLACES. PLACES has the hosts of each copy's ranks, as in "0=a,a 1=b,c".
ran_on() {
  local folder copy places=()
  for folder in "$1"/solvers/*/; do
    [[ $(ls "$folder" | wc -l) == $(cat "$folder"rank* | wc -l) ]]  # each rank started once
    copy=${folder##*-copy} copy=${copy%%-*}
    cat "$folder"rank*
    places+=("$copy=$(sed -n "s/^$copy: .* on \(.*\), CPUs.*/\1/p" "$folder"rank* | paste -sd,)")
  done
  diff <(printf '%s\n' "${places[@]}" | sort | xargs) <(echo "$2")
  echo "ok: $2"
}

no_solver_is_left() {
  for _ in $(seq 20); do pgrep -f "^$work/with_" >/dev/null && sleep 1 || return 0; done
  echo "FAILED: a solver is still running." >&2
  return 1
}
