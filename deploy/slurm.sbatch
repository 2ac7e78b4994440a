#!/usr/bin/env bash
# Sample on every CPU of a Slurm allocation, across as many time limits as it takes. See docs/slurm.md.
#
#   sbatch [--nodes=N] [--time=LIMIT] deploy/slurm.sbatch CONFIG RUN [OPTION]...
#
#SBATCH --job-name=raysample
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

if (($# < 2)); then
    echo "usage: sbatch slurm.sbatch CONFIG RUN [OPTION]..." >&2
    exit 2
fi
config=$1 run=$2
shift 2

# Only this shell gets the warning of the time limit. Until the driver runs, there is nothing to save.
driver='' caught=''
pass_on() {
    caught=$1
    [[ -z $driver ]] || kill -s "$1" "$driver" 2>/dev/null || true
}
trap 'pass_on USR1' USR1
trap 'pass_on TERM' TERM

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
RAY_TMPDIR=$(mktemp -d "${RAY_TMPDIR:-/tmp}/raysample.XXXX") # node-local, and short enough for Ray's sockets
port=$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
export RAY_AUTH_TOKEN RAY_TMPDIR RAY_ADDRESS=$HOSTNAME:$port
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # or each node holds the allocation for 30 s after the run
any_ports=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

python -u -m raysample node "$HOSTNAME" --head --port="$port" --num-cpus=0 --include-dashboard=false \
    "${any_ports[@]}" --block >"$RAY_TMPDIR/head.log" 2>&1 &
until grep -qs "Ray runtime started" "$RAY_TMPDIR/head.log"; do
    kill -0 $! 2>/dev/null || { cat "$RAY_TMPDIR/head.log" >&2; exit 1; }
    sleep 0.2
done

# One Ray node on each machine, this one too. The loss of one leaves the others running.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 \
    bash -c 'exec python -m raysample node "$(hostname)" --num-cpus="$SLURM_CPUS_ON_NODE" "$@"' node \
    --address="$RAY_ADDRESS" "${any_ports[@]}" --block >"$RAY_TMPDIR/nodes.log" &

# On loopback, unless a Prometheus is to find the run. The job's own options come later, and so override these.
metrics=(--metrics-port=0)
[[ -z ${RAYSAMPLE_TARGETS:-} ]] || metrics+=(--metrics-host=0.0.0.0)

command=(run "$config" --out "$run")
if python -m raysample status "$run" &>/dev/null; then command=(resume "$run"); fi
python -m raysample "${command[@]}" "${metrics[@]}" "$@" &
driver=$!
[[ -z $caught ]] || pass_on "$caught"

while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done # a trapped signal cuts `wait` short
status=0
wait "$driver" || status=$?
if ((status == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
