#!/usr/bin/env bash
# Runs its arguments beside a Slurm cluster of one node, on loopback. It needs Debian's slurm-wlm.
set -euo pipefail
directory=$(mktemp -d)
chmod 755 "$directory"
trap 'scancel --me; kill $(jobs -p); wait; rm -rf "$directory"' EXIT
export SLURM_CONF=$directory/slurm.conf REM_TSRL_TEST_CLUSTER=1
mkdir "$directory/state" "$directory/spool"
cat > "$SLURM_CONF" <<END
ClusterName=tests
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$directory/munge.socket,cred_expire=5
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=all Nodes=localhost Default=YES State=UP
END
mungekey --create --keyfile="$directory/munge.key"
munged --foreground --force --socket="$directory/munge.socket" --key-file="$directory/munge.key" \
    --pid-file="$directory/munge.pid" --seed-file="$directory/munge.seed" 2> "$directory/log" &
until [ -S "$directory/munge.socket" ]; do sleep 0.1; done
slurmctld -D >> "$directory/log" 2>&1 &
slurmd -D -N localhost >> "$directory/log" 2>&1 &
timeout 60 sh -c 'until sinfo -h -o %T | grep -qx idle; do sleep 0.5; done' || { cat "$directory/log"; exit 1; }
"$@"
