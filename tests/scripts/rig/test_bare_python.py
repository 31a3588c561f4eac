"""scripts/test starts before anything is installed."""

import subprocess
import sys

from rig.paths import SCRIPTS


def test_it_starts_with_the_standard_library_alone():
    command = [sys.executable, "-S", "-E", SCRIPTS / "test", "--help"]
    assert b"--all" in subprocess.check_output(command)
