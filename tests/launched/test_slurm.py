"""The batch scripts of jobs/, as they are shipped, on a private SLURM that listens on loopback."""

import os
import re
import socket
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from launching import ROOT, succeed

pytestmark = pytest.mark.slurm

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Slurm:
    def __init__(self, folder):
        self.work = folder / "work"
        self.work.mkdir()
        for name in ("jobs", "benchmarks"):
            (self.work / name).symlink_to(ROOT / name)
        self.env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "PYTHONPATH": str(ROOT)}

    def __call__(self, *command, check=True):
        options = {"env": self.env, "cwd": self.work, "timeout": 60, "text": True}
        done = subprocess.run(list(map(str, command)), capture_output=True, **options)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self("scontrol", "show", "job", job))[1]

    def output(self, job):
        path = self.work / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def finish(self, job):
        until(lambda: self.field(job, "JobState") in ("COMPLETED", "FAILED"), f"job {job}", 200)
        assert self.field(job, "JobState") == "COMPLETED", self.output(job)
        return self.output(job)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("slurm"), (free_port(), free_port())
    host = socket.gethostname().partition(".")[0]
    # With NoInAddrAny, SLURM listens on the address of the host's name.
    assert socket.gethostbyname(socket.gethostname()).startswith("127."), "that is not loopback"
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    cluster, daemons = Slurm(folder), []
    names = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={folder}/munge.{name}" for option, name in names.items()]
    try:
        for command in (
            ["munged", "--foreground", "--force", *munge],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            with open(folder / f"{command[0]}.log", "w") as log:
                program = [f"/usr/sbin/{command[0]}", *command[1:]]
                daemons.append(
                    subprocess.Popen(program, env=cluster.env, stdout=log, stderr=log, cwd=folder)
                )
            until((folder / "munge.socket").exists, "munge")
        until(lambda: cluster("sinfo", "-h", "-o", "%t", check=False) == "idle", "the node", 60)
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        listening = [s[1] for s in sockets if s[3] == "0A" and int(s[1][-4:], 16) in ports]
        assert len(listening) == 2 and all(address[6:8] == "7F" for address in listening)
        yield cluster
        cluster("scancel", "--partition=all")
        until(lambda: not cluster("squeue", "-h"), "the jobs to end")
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait(30)


def test_the_cpu_script(slurm):
    output = slurm.finish(slurm("sbatch", "--parsable", "jobs/cpu.sbatch"))
    assert "4 ranks saved" in output and "3 ranks restored" in output
    assert "every value is the same" in output and "%|" not in output


def test_the_benchmark_script(slurm):
    job = slurm("sbatch", "--parsable", "jobs/benchmark.sbatch", "program")
    assert "1,000 Allreduce calls" in slurm.finish(job)


def test_a_signalled_job_requeues_itself_and_resumes_on_fewer_tasks(slurm):
    args = "--shape", 21, 19, 14, "--steps", 3000, "--save-every", 50
    job = slurm("sbatch", "--parsable", "jobs/preemptible.sbatch", "waves", *args)
    until(lambda: list(slurm.work.glob("waves/step-*.h5")), "a first checkpoint")
    slurm("scancel", "--signal=USR1", job)
    until(
        lambda: (slurm.field(job, "Restarts"), slurm.field(job, "JobState")) == ("1", "PENDING"),
        "the requeue",
    )
    stopped = int(re.search(r"saved step (\d+)", slurm.output(job))[1])
    assert 50 <= stopped < 3000
    # Not at once: slurmd refuses a job within a second or two of having ended it.
    slurm("scontrol", "update", f"JobId={job}", "NumTasks=3", "NumCPUs=3", "StartTime=now+4")
    assert f"starting at step {stopped} on (x=1, y=3)" in slurm.finish(job)

    succeed(2, ROOT / "jobs/simulation.py", slurm.work / "straight", *args, seconds=120)
    last = "step-000003000.h5"
    with (
        h5py.File(slurm.work / "waves" / last) as a,
        h5py.File(slurm.work / "straight" / last) as b,
    ):
        np.testing.assert_allclose(a["u"], b["u"], rtol=0, atol=1e-12)


def test_the_manager_learns_the_time_limit(slurm):
    text = "from hpcshard.checkpoint.deadline import slurm_seconds_left as f; print(f())"
    assert 540 < float(slurm("srun", "--time=10", "python", "-c", text)) <= 600


def test_a_launcher_that_does_not_suit_the_library_is_an_error(slurm):
    command = "srun --mpi=none -n 2 python -c 'import hpcshard; hpcshard.init()' 2>&1"
    assert "srun started 2 processes" in slurm("sh", "-c", command, check=False)
