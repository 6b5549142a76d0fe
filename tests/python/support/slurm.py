"""A Slurm of one node, on loopback and with no authentication, in the working directory."""

import contextlib
import getpass
import os
import socket
import subprocess
from pathlib import Path

from ranks import DEADLINE, wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def output_of(*command):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE, check=False
    ).stdout.strip()


def write_config(folder, tracking):
    user, host = getpass.getuser(), socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "ProctrackType": f"proctrack/{tracking}",
        "MpiDefault": "none",
        "NodeName": "localhost NodeAddr=127.0.0.1 CPUs=1",
        "PartitionName": "all Nodes=localhost Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))


@contextlib.contextmanager
def running(tracking):
    """Use it in a network namespace, since its daemons listen on every interface.

    With the `tracking` "linuxproc" a signal reaches every process of a step, and with "pgid" those
    in the task's process group.
    """
    folder = Path("slurm").resolve()
    folder.mkdir()
    write_config(folder, tracking)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with (folder / "log").open("w") as log:
        commands = ["/usr/sbin/slurmctld", "-D"], ["/usr/sbin/slurmd", "-D", "-N", "localhost"]
        daemons = [subprocess.Popen(one, stdout=log, stderr=log) for one in commands]
    try:
        wait_until(lambda: output_of("sinfo", "-h", "-o", "%T") == "idle")
        yield
    finally:
        output_of("scancel", "--full", "--signal=KILL", "--partition=all")
        for daemon in daemons:
            daemon.terminate()
            daemon.wait(DEADLINE)
