#!/bin/bash
# Starts Ray on the allocation and trains on it. With marl-harness's environment active, in a folder
# that all nodes mount:
#   sbatch scripts/cluster/slurm.sbatch --exp clean_up --seeds 5
# Five minutes before its time is up, the run is saved and the job is queued again, to resume. To go
# on with an earlier job's run, give --resume RUN.
#SBATCH --job-name=marl-harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
# Ray's other ports are fixed, so it cannot share a node with another Ray.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Others may use these nodes, and whoever reaches Ray's ports can run code as you.
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

trap 'echo "Less than five minutes are left, and training has not begun. Raise --time." >&2; exit 1' USR1

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# The address by which this node reaches the others. Its own name may lead to a loopback address.
head=$(python -c 'import socket, sys
probe = socket.socket(type=socket.SOCK_DGRAM)
probe.connect((sys.argv[1], 9))
print(probe.getsockname()[0])' "${nodes[-1]}")
port=$((20000 + SLURM_JOB_ID % 10000))
address="$head:$port"

start_ray() {
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
}

# This script runs on the first node, which makes that the head and the run's writer.
start_ray "${nodes[0]}" --head --node-ip-address="$head" --port="$port" --include-dashboard=false
until timeout 60 ray health-check --address="$address" >/dev/null 2>&1; do
    if [ "$SECONDS" -gt 300 ] || ! kill -0 $! 2>/dev/null; then
        echo "Ray's head did not start. Its errors are above." >&2
        exit 1
    fi
    sleep 2
done
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done
# The run checks only the nodes that are there when it starts.
python -c '
import sys, time, ray
ray.init(address=sys.argv[1])
for _ in range(150):
    if sum(node["Alive"] for node in ray.nodes()) >= int(sys.argv[2]):
        sys.exit()
    time.sleep(2)
sys.exit("Not all nodes joined Ray within five minutes. Their errors are above.")
' "$address" "${#nodes[@]}"

run=(--run-id "slurm-$SLURM_JOB_ID" --resume-or-start)
for word in "$@"; do
    if [ "${word%%=*}" = --resume ]; then run=(); fi
done
# A run that ends early prints how to resume it, and this job's Ray is gone by then.
HARNESS_SUBMITTED_AS="sbatch $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o || true)"
export HARNESS_SUBMITTED_AS
signal=none
trap 'signal=late; kill -TERM $!' USR1
trap 'signal=cancelled; kill -TERM $!' TERM
python -m harness.train --address "$address" ${run[@]+"${run[@]}"} "$@" &
trainer=$!

status=0
wait "$trainer" || status=$?
if [ "$signal" != none ]; then
    status=0
    wait "$trainer" || status=$?
fi
if [ "$signal" = late ] && [ "$status" -eq 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
