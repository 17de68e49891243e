import subprocess
import sys


def test_a_worker_that_an_older_daemon_starts_says_what_to_do():
    command = [sys.executable, "-m", "pyrite.worker"]
    setup = '{"name": "worker-2", "plan": {"chunk": 1024}}\n'
    result = subprocess.run(command, input=setup, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and "start the service again" in result.stderr
