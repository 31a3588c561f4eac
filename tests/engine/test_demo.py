"""scripts/demo, as a user runs it."""

import json
import re
import subprocess
import sys
from http.client import HTTPConnection

import pytest
from cold_and_warm import PIN

from rig.paths import SCRIPTS

pytestmark = pytest.mark.slow


@pytest.fixture(params=[PIN] if PIN != "0.28.0" else [])
def demo(request):
    return [sys.executable, SCRIPTS / "demo", f"--pin={request.param}"]


def test_both_runners_show_stocks_hits_and_the_patched(demo, users_environment):
    output = subprocess.check_output(demo, text=True, env=users_environment)
    resends = re.findall(r"the same prompt again +1000 +(\d+) +(\d+)", output)
    assert resends == [("512", "992")] * 2
    turns = re.findall(r"a reply of 40, 20 more +760 +(\d+) +(\d+)", output)
    beside_mamba = "688" if PIN == "0.35.0" else "736"
    assert turns == [("512", "736"), ("512", beside_mamba)]
    assert "drafter against cold" in output


def test_the_mamba_model_is_served_with_the_users_flags(demo, users_environment):
    command = [*demo, "--serve", "--model=mamba", "--prefix-match-unit", "64"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=users_environment
    ) as process:
        try:
            lines = (line for line in process.stdout if " is serving at " in line)
            port = int(re.search(r"127\.0\.0\.1:(\d+)", next(lines))[1])
            body = json.dumps({"prompt": list(range(3, 253)), "max_tokens": 1})
            headers = {"Content-Type": "application/json"}
            connection = HTTPConnection("127.0.0.1", port)
            for _ in range(2):
                connection.request("POST", "/v1/completions", body, headers)
                usage = json.load(connection.getresponse())["usage"]
        finally:
            process.terminate()
    assert usage["prompt_tokens_details"]["cached_tokens"] == 192
    assert process.returncode == 0
