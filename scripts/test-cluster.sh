#!/bin/bash
# A Slurm cluster that lasts for one command. Needs root, but changes nothing outside its own
# namespaces. The command runs on "head"; n1 to n3 have 4 CPUs and 4 make-believe GPUs each.
#
#   test-cluster.sh with COMMAND...     such as bash
# and, inside it:
#   test-cluster.sh on NODE COMMAND...
#   test-cluster.sh ssh NODE WORDS...   as mpirun expects of ssh
#   test-cluster.sh cut NODE            its packets vanish, with no error to either side
#   test-cluster.sh mend NODE
#   test-cluster.sh kill NODE           a power cut: its processes die, and nobody is told
#   test-cluster.sh down NODE           Slurm gives up on it, as it would after some minutes
#   test-cluster.sh revive NODE         it is back and idle, whatever had happened to it
#   test-cluster.sh pids NODE           its processes, but for the one that holds it open
#
# Node N is 10.77.0.N and fd77::N. The machines share all files but /run/node and /dev/shm.
# Like many real ones, each also has a bridge docker0 at 172.17.0.1, which leads nowhere.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
self=$(realpath "$0")
state=/run/cluster
nodes=(1 2 3)

write_configuration() {
    {
        echo "127.0.0.1 localhost"
        echo "10.77.0.254 head"
        for n in "${nodes[@]}"; do echo "10.77.0.$n n$n"; done
    } >$state/hosts
    mount --bind $state/hosts /etc/hosts
    # Slurm wants a device file for each GPU, and any will do.
    mknod $state/gpu0 c 1 3
    mknod $state/gpu1 c 1 5
    mknod $state/gpu2 c 1 7
    mknod $state/gpu3 c 1 9
    echo "Name=gpu File=$state/gpu[0-3] Flags=nvidia_gpu_env" >$state/gres.conf
    echo "CgroupPlugin=cgroup/v1" >$state/cgroup.conf
    cat >$state/slurm.conf <<END
ClusterName=accel
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=$state/jobs
SlurmctldPidFile=$state/controller.pid
SlurmctldLogFile=$state/controller.log
SlurmdSpoolDir=$state/spool-%n
SlurmdPidFile=$state/slurmd-%n.pid
SlurmdLogFile=$state/slurmd-%n.log
SlurmdParameters=config_overrides
TmpFS=/run/node
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
GresTypes=gpu
NodeName=n[1-${#nodes[@]}] CPUs=4 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
END
}

# Gives the current network namespace's eth0 its addresses, and the machine its private folders.
become_machine() {
    hostname "$1"
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs /run/node
    ip link set lo up
    ip link add docker0 up type bridge
    ip address add 172.17.0.1/16 dev docker0
    ip link set eth0 up
    ip address add "10.77.0.$2/24" dev eth0
    if [ -d /proc/sys/net/ipv6 ]; then ip address add "fd77::$2/64" dev eth0 nodad; fi
}

# The hardware address is fixed, since the other machines remember it while the node is dead.
power_on() {
    ip netns add "$1"
    ip link add "cable-$1" up master eth0 type veth \
        peer name eth0 address "02:77:00:00:00:0${1#n}" netns "$1"
    setsid --fork ip netns exec "$1" unshare --uts --mount "$self" node "${1#n}" \
        </dev/null &>>"$state/boot-$1.log"
}

# The cable goes first and for good, or the kernel would say goodbye on behalf of the dead. They are
# all stopped before any is killed, so that none can react to the death of another.
power_off() {
    local pids
    ip link delete "cable-$1"
    rm "$state/$1.pid"
    mapfile -t pids < <(ip netns pids "$1")
    while [ ${#pids[@]} -gt 0 ]; do
        kill -STOP "${pids[@]}" 2>/dev/null || true
        kill -KILL "${pids[@]}" 2>/dev/null || true
        mapfile -t pids < <(ip netns pids "$1")
    done
    ip netns delete "$1"
    rm -rf "$state/spool-$1" "$state/slurmd-$1.pid"
}

# Asked about one node alone, Slurm answers with a stale count of its busy CPUs.
is_idle() {
    [ -s "$state/slurmd-$1.pid" ] &&
        [ "$(sinfo --noheader --Node --format='%N %t' | grep "^$1 ")" = "$1 idle" ]
}

await_idle() {
    until is_idle "$1"; do
        if [ $SECONDS -gt 120 ]; then
            echo "test-cluster.sh: $1 did not come up" >&2
            tail $state/*.log >&2
            exit 1
        fi
        sleep 0.1
    done
}

# It is drained too, or a reply that it sent just before its death would put it back in service.
mark_down() {
    scontrol update NodeName="$1" State=DRAIN Reason=test
    scontrol update NodeName="$1" State=DOWN Reason=test
}

# Slurm lets go of a node's jobs when it is marked down, and takes it back when its daemon reports.
revive() {
    if [ -e "$state/$1.pid" ]; then
        ip link set "cable-$1" master eth0
        if is_idle "$1"; then return; fi
        power_off "$1"
    fi
    mark_down "$1"
    scontrol update NodeName="$1" State=UNDRAIN
    power_on "$1"
    await_idle "$1"
}

start_daemons() {
    mungekey --create --keyfile=$state/munge.key
    munged --force --key-file=$state/munge.key --pid-file=$state/munge.pid \
        --log-file=$state/munge.log --seed-file=$state/munge.seed
    slurmctld -c
    for n in "${nodes[@]}"; do power_on "n$n"; done
    for n in "${nodes[@]}"; do await_idle "n$n"; done
}

verb=${1:-}
[ $# -lt 2 ] || shift
case $verb in
with) exec unshare --pid --kill-child --mount-proc --net --uts --ipc "$self" head "$@" ;;
head)
    # Process 1: when it ends, the kernel removes all the rest.
    [ $$ = 1 ]
    mount -t tmpfs -o mode=755 tmpfs /run
    mkdir -p $state/jobs /run/munge /run/node
    # Left to itself, a bridge borrows a cable's address, and changes it when that node dies.
    ip link add eth0 address 02:77:00:00:00:fe type bridge
    become_machine head 254
    write_configuration
    export SLURM_CONF=$state/slurm.conf OMPI_MCA_orte_tmpdir_base=/run/node
    export PRTE_MCA_prte_tmpdir_base=/run/node
    start_daemons
    "$@"
    ;;
node)
    become_machine "n$1" "$1"
    mkdir "$state/spool-n$1"
    echo $$ >"$state/n$1.pid"
    slurmd -N "n$1"
    exec sleep infinity
    ;;
on) exec nsenter --target "$(cat "$state/$1.pid")" --mount --net --uts --wdns="$PWD" -- "${@:2}" ;;
ssh) exec "$self" on "$1" sh -c "${*:2}" ;;
cut) ip link set "cable-$1" nomaster ;;
mend) ip link set "cable-$1" master eth0 ;;
kill) power_off "$1" ;;
down) mark_down "$1" ;;
revive) revive "$1" ;;
pids) ip netns pids "$1" | sed "/^$(cat "$state/$1.pid")$/d" ;;
*)
    sed -n '2,/^set /s/^# \{0,1\}//p' "$self" >&2
    exit 2
    ;;
esac
