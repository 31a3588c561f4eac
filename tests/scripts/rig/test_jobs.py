"""No process that a job starts outlives scripts/test."""

import signal
import subprocess
import sys

import pytest

from rig.paths import SCRIPTS

# The stray holds a copy of stdout, so that pipe ends only once the stray is gone.
RUN = """
import os, pathlib, signal, subprocess, sys, time
from rig.checks.jobs import Job, Result, run_all

def job():
    daemon = f"sleep 100 & echo started >&{out}"
    subprocess.run(["bash", "-c", daemon], pass_fds=[out], start_new_session=True)
    time.sleep(float(sys.argv[2]))
    return Result(passed=1)

out = os.dup(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
for done in run_all([Job("job", job, 1)], 1, pathlib.Path(sys.argv[1])):
    print(done.result)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans over")
@pytest.mark.parametrize("stop", [None, signal.SIGINT, signal.SIGKILL])
def test_a_daemon_ends_with_its_job(tmp_path, stop):
    command = [sys.executable, "-c", RUN, tmp_path, "100" if stop else "0"]
    run = subprocess.Popen(command, cwd=SCRIPTS, stdout=subprocess.PIPE, text=True)
    assert "started\n" in run.stdout
    if stop:
        run.send_signal(stop)
    rest, _ = run.communicate(timeout=60)
    assert stop or "passed=1" in rest
