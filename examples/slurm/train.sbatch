#!/usr/bin/env bash
# Train on any number of nodes, or on part of one. The arguments are a recipe and its overrides, or overrides alone
# (after `--entry sft` for SFT):
#
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 --time=24:00:00 examples/slurm/train.sbatch examples/deepscaler/16k.sh
#
# Five minutes before the time limit, the run saves and the job is requeued. It is also requeued if a node is lost.
# PYTHON names the interpreter, and MAX_REQUEUES limits the number of requeues.
#
#SBATCH --job-name=tandem
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [[ ${1:-} == *.sh && $1 != *=* ]]; then
  TANDEM_ENTRY=slurm bash "$@" &
else
  "${PYTHON:-python}" -m trainer.slurm "$@" &
fi
job=$!
cancelled=false
trap 'kill -USR1 "$job"' USR1
trap 'cancelled=true; kill -TERM "$job"' TERM

# A trapped signal ends `wait` early.
while wait "$job"; status=$?; kill -0 "$job" 2>/dev/null; do :; done

# Status 75 means that the run should be started again.
# After SIGTERM, Slurm itself knows whether the job was cancelled or pre-empted.
if [[ $status == 75 && $cancelled == false ]] && ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-100})); then
  # One task of an array has the array's own id, which would requeue all of them.
  own=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
  scontrol requeue "${own:-$SLURM_JOB_ID}"
fi
exit "$status"
