#!/bin/bash
# Train on several nodes, and go back into the queue when preempted or out of time:
#
#     sbatch --nodes=4 scripts/slurm.sbatch scheduler=multistep
#
# Submit it with runner's environment active, from a directory that all nodes share. The arguments are overrides.
#
#SBATCH --job-name=runner
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -u

# One task of an array has the array's own id, which would name all of them.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# USR1 reaches only this shell. Passed on as it is, it would kill torchrun; and srun answers TERM by killing its tasks.
# scancel sends TERM straight to the tasks, and torchrun hands it to the ranks, which save.
out_of_time=
trap 'out_of_time=yes; scancel --signal=TERM "$job"' USR1
# Slurm sends TERM to the tasks itself. If this shell died of it, the job would end before they had saved.
trap : TERM

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST") || exit
head=${nodes%%$'\n'*}
port=${RENDEZVOUS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# runner leaves its exit status here if a restart could not help, as after a mistake in the config.
export RUNNER_STATUS_FILE=$PWD/.runner-status-$SLURM_JOB_ID
rm -f "$RUNNER_STATUS_FILE"

# How long torchrun lets the ranks save before it kills them. Where it lacks this setting, that is 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-150}

# In the background, because bash runs no trap while a command is in the foreground.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$head:$port" --rdzv-id="$SLURM_JOB_ID" \
    -m runner "$@" &
step=$!

# If only some nodes have met that mistake, the others would wait for them.
(
    while sleep 1 && kill -0 "$step"; do
        [[ -s $RUNNER_STATUS_FILE ]] && sleep 20 && scancel --signal=TERM "$job"
    done
) &>/dev/null &
watcher=$!
disown "$watcher"  # Otherwise bash may report in the job's output that it was killed.

# A trap cuts `wait` short. The last `wait` gives the status, which bash has kept.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
kill -KILL "$watcher" 2>/dev/null

if [[ -s $RUNNER_STATUS_FILE ]]; then
    status=$(<"$RUNNER_STATUS_FILE")
    rm -f "$RUNNER_STATUS_FILE"
    exit "$status"
fi

# A job that failed, or that someone cancelled, stays ended.
if ((status != 0)) && [[ $out_of_time || $(scontrol show job "$job") =~ PreemptTime=[0-9] ]]; then
    echo "Stopped before the end, so the job goes back into the queue." >&2
    scontrol requeue "$job"
fi
exit "$status"
