# Sourced after common.sh: starts a Slurm on this machine's loopback, until the shell exits.
# Set `nodes`, the `cpus` of each and `task_plugin` first. It needs root.
need "install slurmctld, slurmd, slurm-client and munge" slurmctld slurmd sbatch munged mungekey
daemons=()
finish() {
  scancel --quiet --user root || true
  sleep 2
  kill "${daemons[@]}"
  wait
  rm -rf "$work"
}

chmod 755 "$work"
mkdir state
export SLURM_CONF=$work/slurm.conf
cat >slurm.conf <<CONF
ClusterName=check
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
# MPICH names its shared memory after the job, and an earlier check may have left some behind.
FirstJobId=$((RANDOM * 100 + 1))
AuthInfo=socket=$work/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=$task_plugin
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd-%n.pid
$(for i in $(seq "$nodes"); do
  echo "NodeName=node$i NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((16817 + i)) CPUs=$cpus"
done)
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
echo CgroupPlugin=cgroup/v1 >cgroup.conf
mungekey --create --keyfile munge.key
trap finish EXIT
munged --foreground --force --socket "$work/munge.socket" --key-file "$work/munge.key" \
  --pid-file "$work/munged.pid" --seed-file "$work/munged.seed" 2>munged.log &
daemons+=($!)
sleep 1
slurmctld -D -c 2>slurmctld.log &
daemons+=($!)
for i in $(seq "$nodes"); do
  mkdir "spool-node$i"
  slurmd -D -N "node$i" 2>"slurmd-$i.log" &
  daemons+=($!)
done
for _ in $(seq 60); do [[ $(sinfo -h -o %t 2>/dev/null) == idle ]] && break || sleep 1; done

wait_for() { for _ in $(seq 900); do [[ -n $(squeue -h -j "$1") ]] && sleep 1 || break; done; }
submit() { PYTHON=$python SLURM_MPI_TYPE=pmi2 sbatch --parsable "$@"; }
