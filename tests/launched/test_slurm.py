"""The batch scripts of jobs/, as they are shipped, on a private SLURM that listens on loopback."""

import os
import re
import runpy
import socket
import subprocess
import tempfile
import time
import venv
from pathlib import Path

import h5py
import numpy as np
import pytest
from launching import ROOT, code, succeed

pytestmark = pytest.mark.slurm

CONFIGURATION = """
ClusterName=test
FirstJobId={first_job}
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
SelectTypeParameters=CR_Core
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

    def submit_with(self, program, script, *options, args=()):
        """Submit a shipped script from a folder of its own, in which it finds another program."""
        folder = Path(tempfile.mkdtemp(dir=self.work))
        (folder / "jobs").mkdir()
        for name in ("jobs/simulation.py", "benchmarks.py"):
            (folder / name).write_text(code(program)[1])
        where = f"--chdir={folder}", f"--output={self.work}/slurm-%j.out"
        return self("sbatch", "--parsable", *where, *options, f"jobs/{script}", *args)

    def state(self, job):
        return self.field(job, "JobState"), int(self.field(job, "Restarts"))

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
    # MPICH names its shared memory by the job's id, and trips over what a killed job has left.
    first_job = 1 + int(time.time()) % 500_000 * 100
    settings = CONFIGURATION.format(host=host, ports=ports, folder=folder, first_job=first_job)
    (folder / "slurm.conf").write_text(settings)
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


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--nodes=1", "--ntasks-per-node=3"], "3 tasks, None CPUs"),
        (["--ntasks=4", "--cpus-per-task=2"], "4 tasks, 2 CPUs"),
    ],
)
def test_the_benchmark_script_takes_its_size_from_the_command(slurm, options, expected):
    program = """
        tasks, cpus = map(os.environ.get, ["SLURM_STEP_NUM_TASKS", "SRUN_CPUS_PER_TASK"])
        print(f"{tasks} tasks, {cpus} CPUs")
    """
    assert expected in slurm.finish(slurm.submit_with(program, "benchmark.sbatch", *options))


@pytest.mark.parametrize("script", ["benchmark", "cpu", "gpu", "preemptible"])
def test_without_the_mpich_wheel_a_script_leaves_the_protocol_to_the_site(script, tmp_path):
    """The script is read up to its first srun, by a Python that has no packages."""
    venv.create(tmp_path)
    settings = re.split("^srun", (ROOT / f"jobs/{script}.sbatch").read_text(), flags=re.M)[0]
    env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "2"}
    command = ["bash", "-c", settings + "echo ${SLURM_MPI_TYPE:-default}"]
    assert subprocess.check_output(command, env=env, text=True) == "default\n"


def test_a_cancelled_job_saves_and_stays_cancelled(slurm):
    args = "--shape", 21, 19, 14, "--steps", 10**6, "--save-every", 20
    job = slurm("sbatch", "--parsable", "--ntasks=2", "jobs/preemptible.sbatch", "ended", *args)
    until(lambda: list(slurm.work.glob("ended/step-*.h5")), "a first checkpoint")
    slurm("scancel", job)
    until(lambda: slurm.state(job)[0] != "COMPLETING", "the job to end")
    assert slurm.state(job) == ("CANCELLED", 0)
    saved = re.search(r"stopped early: SIGTERM\nsaved step (\d+)", slurm.output(job))
    assert (slurm.work / f"ended/step-{int(saved[1]):09d}.h5").exists()


def test_what_the_preemptible_script_does_with_each_ending(slurm):
    """The jobs run side by side, since they mostly wait."""
    programs = {
        "killed": "if hs.get_rank(): os.kill(os.getpid(), signal.SIGKILL)\nhs.barrier()",
        "late": "time.sleep(6 * hs.get_rank())\nsys.exit(75)",
        "starting": """
            signal.signal(signal.SIGUSR1, signal.SIG_IGN if hs.get_rank() else signal.SIG_DFL)
            hs.barrier()
            print("starting", flush=True)
            time.sleep(60)
        """,
    }
    jobs = {
        name: slurm.submit_with(program, "preemptible.sbatch", "--ntasks=2")
        for name, program in programs.items()
    }
    until(lambda: "starting" in slurm.output(jobs["starting"]), "the start")
    slurm("scancel", "--signal=USR1", jobs["starting"])
    until(lambda: not slurm("squeue", "-h", "--states=RUNNING,COMPLETING"), "the jobs to end", 60)
    states = {name: slurm.state(job) for name, job in jobs.items()}
    assert states == {"killed": ("FAILED", 0), "late": ("PENDING", 1), "starting": ("PENDING", 1)}
    slurm("scancel", jobs["late"], jobs["starting"])


def test_each_element_of_an_array_requeues_itself_alone(slurm):
    """The last element has the id of the array itself."""
    program = """
        from hpcshard.checkpoint.deadline import slurm_seconds_left
        if sys.argv[1] == "out/2":
            print(f"{slurm_seconds_left() / 3600:.0f} hour left", flush=True)
            sys.exit(75)
        time.sleep(100)
    """
    options = "--array=1-2", "--ntasks=1"
    job = slurm.submit_with(program, "preemptible.sbatch", *options, args=["out"])
    until(lambda: "1 hour left" in slurm.output(job), "the last element", 60)
    until(lambda: slurm.state(f"{job}_2") == ("PENDING", 1), "the requeue", 60)
    assert slurm.state(f"{job}_1") == ("RUNNING", 0)
    slurm("scancel", job)


def test_python_in_the_shell_of_srun_is_a_job_of_one_rank(slurm):
    python = "python -c 'import hpcshard; print(hpcshard.get_world_size(), \"rank\")'"
    controller, terminal = os.openpty()
    with open(controller, "w") as keyboard, open(terminal) as stdin:
        keyboard.write(f"{python} > typed.txt 2>&1; exit\n")
        keyboard.flush()
        command = ["srun", "--pty", "--mpi=none", "-n", "8", "sh"]
        options = {"env": slurm.env, "cwd": slurm.work, "timeout": 60}
        subprocess.run(command, stdin=stdin, stdout=stdin, check=True, **options)
    assert (slurm.work / "typed.txt").read_text() == "1 rank\n"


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


def test_the_manager_follows_the_end_of_a_suspended_job(slurm):
    """SLURM_JOB_END_TIME, which SLURM sets since 23.02, is out of date after a suspension."""
    program = """
        os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + 2)
        manager = hs.CheckpointManager("run")
        print("running", flush=True)
        while not os.path.exists(sys.argv[1]):
            assert not manager.should_stop()
            time.sleep(0.1)
        assert not manager.should_stop()
        assert manager._deadline._longest_step < 2 < manager._deadline._clock.stopped
    """
    done = slurm.work / "resumed"
    job = slurm.submit_with(program, "preemptible.sbatch", "--ntasks=1", "--time=1", args=[done])
    until(lambda: "running" in slurm.output(job), "the start")
    slurm("scontrol", "suspend", job)
    time.sleep(5)
    slurm("scontrol", "resume", job)
    done.touch()
    slurm.finish(job)


def test_a_launcher_that_does_not_suit_the_library_is_an_error(slurm):
    command = "srun --mpi=none -n 2 python -c 'import hpcshard; hpcshard.init()' 2>&1"
    assert "srun started 2 processes" in slurm("sh", "-c", command, check=False)


def test_the_torch_job_is_suspended_signalled_and_requeued_and_keeps_its_losses(slurm):
    """Each signal reaches the workers of the DataLoaders too."""
    import torch

    def losses():
        found = re.findall(r"step (\d+): training loss (\S+)", slurm.output(job))
        return {int(step): float(loss) for step, loss in found}

    steps, settings = 500, "ALL,PROGRAM=jobs/fsdp.py,HPCSHARD_TIMEOUT=0,GLOO_SOCKET_IFNAME=lo"
    script = "jobs/preemptible.sbatch", "fsdp", "--tp", 1, "--steps", steps
    job = slurm("sbatch", "--parsable", "--ntasks=3", f"--export={settings}", *script)
    until(losses, "a first checkpoint")
    slurm("scontrol", "suspend", job)
    time.sleep(4)  # SLURM sends SIGTSTP, and SIGSTOP two seconds later
    slurm("scontrol", "resume", job)
    before = max(losses())
    until(lambda: max(losses()) > before, "the job to go on")
    slurm("scancel", "--signal=TERM", job)
    until(lambda: slurm.state(job) != ("RUNNING", 0), "the job to stop")
    assert "stopped early: SIGTERM" in slurm.output(job), slurm.output(job)
    until(lambda: slurm.state(job) == ("PENDING", 1), "the requeue")
    assert (slurm.work / f"fsdp/step-{max(losses()):09d}.h5").exists()
    slurm("scontrol", "update", f"JobId={job}", "NumTasks=2", "NumCPUs=2", "StartTime=now+4")

    program, expected = runpy.run_path(str(ROOT / "jobs/fsdp.py")), {}
    model = program["new_model"]()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, steps + 1):
        (loss := program["loss_of"](model, program["Batches"]()[step])).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected[step] = loss.item()
    assert "Traceback" not in slurm.finish(job)
    assert losses().keys() >= set(range(10, steps + 1, 10))
    assert losses() == pytest.approx({step: expected[step] for step in losses()}, rel=1e-9)
    assert (slurm.work / "fsdp" / "model.safetensors").exists()
