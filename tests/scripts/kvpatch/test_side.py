"""A side ends when it is closed, whatever it still had to do."""

import subprocess
import sys
from pathlib import Path

import kvpatch

BUSY_SIDES = """
import time
from kvpatch.side import Side

sides = Side(), Side()
for side in sides:
    side.submit(time.sleep, 600)
    side.submit(len, bytes(2 << 20))  # More than a pipe holds.
time.sleep(0.5)
for side in sides:
    side.close()
print("closed")
"""


def test_closing_does_not_wait_for_jobs_that_nobody_will_read():
    done = subprocess.run(
        [sys.executable, "-c", BUSY_SIDES],
        cwd=Path(kvpatch.__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.stdout == "closed\n"
