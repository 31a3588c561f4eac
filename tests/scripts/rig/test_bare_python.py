"""The scripts start before anything is installed."""

import subprocess
import sys

import pytest

from rig.paths import SCRIPTS


@pytest.mark.parametrize("script, flag", [("test", b"--all"), ("demo", b"--serve")])
def test_it_starts_with_the_standard_library_alone(script, flag):
    command = [sys.executable, "-S", "-E", SCRIPTS / script, "--help"]
    assert flag in subprocess.check_output(command)
