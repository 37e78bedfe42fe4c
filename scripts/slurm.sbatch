#!/usr/bin/env bash
# Usage: sbatch [SBATCH OPTIONS] scripts/slurm.sbatch [OPTIONS]
# Trains on all the job's tasks. Shortly before the wall time the run gets a signal and
# saves, and the job requeues itself and resumes, until a stop rule holds. time_limit counts from
# each start, so it will not do as the only rule.
#
# Load your site's MPI and activate your Python environment before sbatch, or just below.
# OUTPUT_DIR is where runs go; give it in place of --output_dir. SLURM_MPI_TYPE picks srun's plugin:
# pmi2 for MPICH, pmix for Open MPI. RESUME_OPTIONS are given to each resume.
# With RANKS, the run has only that many ranks, all on the job's first node. That leaves the other
# nodes to a Solver's hosts.
#SBATCH --job-name=exarl-lite
#SBATCH --ntasks=4
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
python=${PYTHON:-python}
output_dir=${OUTPUT_DIR:-results}
name=job$SLURM_JOB_ID
run=$output_dir/EXP000/$name
# srun does not inherit --cpus-per-task. Giving it unasked would imply --exact, and leave CPUs idle.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
  export SRUN_CPUS_PER_TASK=${SRUN_CPUS_PER_TASK:-$SLURM_CPUS_PER_TASK}
fi
launch=(srun --kill-on-bad-exit)
if [[ -n ${RANKS:-} ]]; then
  # Ranks that wait for a solver need no CPU each. The solver's own srun must not inherit that.
  launch+=(--relative=0 --nodes=1 --ntasks="$RANKS" --overcommit env -u SLURM_OVERCOMMIT)
fi
# Rank 0 notes its process id, for the signal below.
leader=$(mktemp)
trap 'rm -f "$leader"' EXIT
# shellcheck disable=SC2016
launch+=(bash -c '[[ ${SLURM_PROCID:-} != 0 || ! -e $0 ]] || echo $$ >"$0"; exec "$@"' "$leader")
# The id of an array's last task is also that of the whole array.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

steps() { grep -so '"env_steps": [0-9]*' "$run/checkpoint/checkpoint.json" || echo '"env_steps": 0'; }
before=$(steps)

if [[ -e $run/config.json ]]; then
  rm -f "$run/summary.json"  # it tells how the last start ended
  # shellcheck disable=SC2086
  "${launch[@]}" "$python" -m driver resume "$run" ${RESUME_OPTIONS:-} &
else
  "${launch[@]}" "$python" -m driver "$@" \
    --output_dir "$output_dir" --experiment_id EXP000 --run_id "$name" &
fi
# Only rank 0 gets the signal, if it runs on this node. Slurm would send it to every process that a
# rank has started. A solver would die of it, and under MPICH leave shared memory behind that breaks
# the step with the same number after the requeue.
step=$! interrupted=yes
trap 'interrupted=yes; id=$(<"$leader"); kill -USR1 "${id:-$step}" || true' USR1
while [[ -n $interrupted ]]; do
  interrupted= status=
  wait "$step" || status=$?
done

# scancel ends this script too, so a cancelled job does not get here.
if grep -qs '"stop_reason": "signal"' "$run/summary.json"; then
  if [[ $(steps) == "$before" ]]; then
    echo "The signal came before any step was taken. Ask for more --time." >&2
    exit 1
  fi
  echo "Saved before the wall time. Requeueing job $job."
  scontrol requeue "$job"
elif [[ -z ${status:-} && ( -e $run/UNFINISHED || ! -e $run/summary.json ) ]]; then
  echo "The run in $run did not finish, though no rank reported a failure. Did an env exit?" >&2
  exit 1
fi
exit "${status:-0}"
