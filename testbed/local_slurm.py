"""A Slurm cluster of two nodes on this machine, with its own key, ports and folder."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from testbed.local_ranks import free_port

CONFIG = """
ClusterName=check
SlurmctldHost={host}
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName={nodes[0]} NodeHostname={host} Port={ports[1]} CPUs=4 RealMemory=64000
NodeName={nodes[1]} NodeHostname={host} Port={ports[2]} CPUs=4 RealMemory=64000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2
"""


def _program(name: str) -> str:
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if not found:
        raise RuntimeError(f"{name} is missing: apt-get install slurmctld slurmd slurm-client munge")
    return found


@contextlib.contextmanager
def cluster(folder: Path) -> Iterator[dict[str, str]]:
    """Yields the environment in which sbatch and its fellows reach this cluster, and no other."""
    config = folder / "slurm.conf"
    host = socket.gethostname().partition(".")[0]
    nodes = (host, f"{host}z")  # ranks meet at the first, so its name has to resolve
    ports = [free_port() for _ in range(3)]
    config.write_text(CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder, nodes=nodes))
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
    environment["SLURM_CONF"] = str(config)
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    commands = [
        [_program("munged"), "--foreground", "--force", f"--socket={folder}/munge.socket", *munge],
        [_program("slurmctld"), "-D"],
        *([_program("slurmd"), "-D", "-N", node] for node in nodes),
    ]
    daemons = []
    with open(folder / "daemons.log", "w") as log:
        try:
            for command in commands:
                daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
                time.sleep(1)
            yield environment
        finally:
            subprocess.run(["scancel", "--me"], env=environment, timeout=60)
            time.sleep(5)
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()
