"""`stop` ends the whole service of its home, whatever became of its files, and nothing else."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from pyrite.client import Client
from pyrite.shared.service import processes
from pyrite.shared.service.home import Home
from support.running import wait_for
from support.terminal import CLIENT, client, environment, processes_of, refused

DAEMON = CLIENT.replace("pyrite-client", "pyrite-daemon")
SLEEP = [sys.executable, "-c", "import time; time.sleep(300)"]


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path.resolve() / "home")
    yield home
    processes.end(processes_of(home))


@pytest.fixture
def spawn():
    with ExitStack() as stack:

        def spawn(command, **options):
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        yield spawn


def stops(home):
    family = processes_of(home)
    assert family and client(home, "stop").stderr == "Stopped.\n"
    return not any(map(processes.alive, family))


@pytest.mark.parametrize("lost", ["", "run", "run/clients"])
def test_a_service_whose_files_were_deleted(home, tiny_model, lost):
    model = tiny_model("granite_bf16")
    pid = Client(home).start(model=model, port=0).daemon_pid
    if lost == "run/clients":
        home.socket("clients").unlink()
    else:
        shutil.rmtree(home.root / lost)
    if not home.socket("clients").exists():  # else it is in /tmp
        assert refused(client(home, "status"), f"process {pid} but cannot be reached")
        assert refused(client(home, "start", "--model", model), "pyrite-client stop")
    rival = subprocess.run([DAEMON, "run", f"--model={model}"], env=environment(home), timeout=60)
    assert rival.returncode == os.EX_TEMPFAIL
    assert stops(home)


def test_a_daemon_that_was_run_by_hand_with_a_relative_home(home, tiny_model, spawn):
    command = [DAEMON, "run", "--port=0", f"--model={tiny_model('granite_bf16')}"]
    daemon = spawn(command, env=os.environ | {"PYRITE_HOME": "home"}, cwd=home.root.parent)
    wait_for(lambda: Client(home).status().state == "ready")
    shutil.rmtree(home.root / "run")
    assert stops(home) and daemon.poll() == 0


def test_a_lock_file_that_is_empty_or_wrong(home, tiny_model, tiny_service, spawn):
    """A full disk leaves it empty."""
    for wrong in (False, True):
        Client(home).start(model=tiny_model("granite_bf16"), port=0)
        with home.lock.open() as lock:
            bystander = spawn([*SLEEP, "pyrite-daemon", "run"], stdin=lock)
        home.lock.write_text(str(bystander.pid) if wrong else "")
        assert stops(home) and bystander.poll() is None
    assert tiny_service.is_ready()


def test_only_the_service_is_signalled(home, spawn):
    bystander = spawn([*SLEEP, "-m", "pyrite.daemon", "run"], env=environment(home))
    (home.folder("run") / "daemon.lock").write_text(str(bystander.pid))
    assert client(home, "stop").stderr == "The service is not running.\n"
    with home.lock.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert refused(client(home, "stop"), "out of reach")
    assert bystander.poll() is None


def test_a_suspended_worker_that_outlived_its_daemon(home, tiny_model, spawn):
    # In this test's own session, the system does not hang up on a suspended orphan.
    command = [DAEMON, "run", f"--model={tiny_model('granite_bf16')}"]
    daemon = spawn(command, env=environment(home))
    wait_for(lambda: Client(home).status().state == "ready")
    worker = psutil.Process(Client(home).status().workers[0].pid)
    worker.send_signal(signal.SIGSTOP)
    daemon.kill()
    daemon.wait()
    assert stops(home) and not processes.alive(worker)
