#!/usr/bin/env bash
# Runs a one-node Slurm on loopback, as the current user, until it is stopped. For tests.
# Needs Debian's slurmctld, slurmd, slurm-client and munge.
# Usage: scripts/slurm.sh FOLDER CONTROLLER_PORT NODE_PORT; clients set SLURM_CONF=FOLDER/slurm.conf.
set -euo pipefail
folder=$(realpath "$1")
export SLURM_CONF=$folder/slurm.conf PATH=$PATH:/usr/sbin
mkdir -p "$folder/state" "$folder/spool"

cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$2
SlurmdPort=$3
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=node Default=YES
END

trap 'kill $(jobs -p) 2> /dev/null; wait' EXIT
mungekey --create --force --keyfile "$folder/munge.key"
munged --foreground --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
  --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" &
until [ -S "$folder/munge.socket" ]; do sleep 0.1; done
slurmctld -D -i &
slurmd -D -N node &
wait -n
