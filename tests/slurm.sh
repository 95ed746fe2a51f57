#!/usr/bin/env bash
# A one-node Slurm cluster, for namespaces of its own: slurm.sh FOLDER SCRIPT SETTINGS
set -euo pipefail
folder=$1 script=$2 settings=$3
batch_script=$PWD/examples/deploy/train.sbatch
export PATH=$PATH:/usr/sbin SLURM_CONF=$folder/slurm.conf
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, Slurm resolves no address
mount -t tmpfs none /run
mkdir /run/munge /run/state /run/spool
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
AuthInfo=cred_expire=5
NodeName=localhost CPUs=2 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
mungekey --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld -D -c 2>"$folder/slurmctld.log" &
slurmd -D -N localhost 2>"$folder/slurmd.log" &
until sinfo -h 2>/dev/null | grep -q idle; do sleep 0.2; done

cd "$folder"
job=$(sbatch --parsable --nodes=1 --ntasks-per-node=2 -o job.log "$batch_script" "$script" a "$settings")
until [ -e a.0.7 ]; do sleep 0.1; done
scontrol requeue "$job"
until grep -q "^RESULT" job.log && [ -z "$(squeue -h)" ]; do sleep 0.5; done
sbatch --wait --ntasks=2 -o alone.log --wrap "python $script b {}"
