#!/usr/bin/env bash
# Runs `tumorboard search` on a Ray cluster that consists of this job's nodes. With the virtual environment activated:
#
#   sbatch --nodes=4 --gpus-per-node=1 deploy/search.sbatch --data /shared/labels.csv --storage /shared/runs --name first
#
# It uses neither `ray stop` nor `ray symmetric-run`, which would also stop this user's other Ray jobs on a shared node.
#SBATCH --job-name=tumorboard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=2:00:00
#SBATCH --no-kill
set -euo pipefail

# The ports, the token and the temporary directory belong to this job, so that several jobs can share a node.
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
address=$(hostname):$port
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=/tmp/tumorboard-$SLURM_JOB_ID RAY_worker_niceness=0
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
# Without this file, Ray's head queries three cloud metadata addresses.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' >~/ray_bootstrap_config.yaml

# run_ray_node FLAGS...: runs Ray with the resources that Slurm allocated here. Ray would claim the whole machine.
run_ray_node() {
  install -d -m 700 "$RAY_TMPDIR" || exit
  exec ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
    --memory=$((${SLURM_MEM_PER_NODE:-$((SLURM_MEM_PER_CPU * SLURM_CPUS_PER_TASK))} * 2 ** 20)) \
    --object-store-memory=$((512 * 2 ** 20)) --dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0 "$@"
}
export -f run_ray_node

# start_step NODE FLAGS...: starts Ray on NODE. Each node has its own step, so that losing one ends no other.
start_step() {
  srun --nodelist="$1" --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'run_ray_node "$@" >/dev/null' bash "${@:2}" &
}

stop_steps() {
  # shellcheck disable=SC2046 # one argument for each process ID
  kill $(jobs -p) 2>/dev/null || true
  wait
  timeout 20 srun --overlap rm -rf "$RAY_TMPDIR" || true
}
trap stop_steps EXIT

start_step "$SLURMD_NODENAME" --head --port=$port --ray-client-server-port=$((port + 1)) --include-dashboard=false
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  [ "$node" = "$SLURMD_NODENAME" ] || start_step "$node" --address="$address"
done

# A search uses the nodes that are up when it starts.
RAY_ADDRESS=$address python - <<'PYTHON'
import os, sys, time
import ray

node_count, deadline = int(os.environ["SLURM_JOB_NUM_NODES"]), time.monotonic() + 300
while not ray.is_initialized() or sum(node["Alive"] for node in ray.nodes()) < node_count:
    if time.monotonic() > deadline:
        sys.exit(f"Ray did not start on all {node_count} nodes within 300 s.")
    time.sleep(1)
    try:
        ray.is_initialized() or ray.init(logging_level="ERROR")
    except ConnectionError:
        pass
PYTHON

RAY_ADDRESS=$address tumorboard search "$@"
