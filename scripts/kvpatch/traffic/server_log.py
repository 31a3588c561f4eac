"""vLLM's own request log, which holds each prompt and reply as token ids."""

import ast
import contextlib
import itertools
import json
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvpatch.traffic import bodies
from kvpatch.traffic.files import BadInput, numbered_lines
from kvpatch.traffic.records import Record, Reply

CAPTURE = (
    "start the server with VLLM_LOGGING_LEVEL=DEBUG and --enable-log-requests "
    "--enable-log-outputs, and without --max-log-len"
)
_SNIFFED_LINES = 1000
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SOURCE = re.compile(r"\[[\w./]+\.py:\d+\] ")
_MARK = re.compile(
    rf'[A-Z]{{4}} \d\d-\d\d [\d:.]+ {_SOURCE.pattern}|"name": "vllm\.|Received request '
)
_MESSAGE = re.compile(
    r"Request (?P<body>\S+) JSON body: "
    r"|Request (?P<prompt>\S+) details: prompt: "
    r"|Received request (?P<received>\S+): params: "
    r"|Generated response (?P<reply>\S+)(?P<stream> \([a-z ]+\))? details: "
    r"output_token_ids: "
    r"|non-default args: .*'max_log_len': (?P<limit>\d)"
)
_PROMPT_END = re.compile(r"(\[[\d, ]*\]|None), prompt_embeds shape: (.*)\.")
_ADAPTER = re.compile(r"lora_request: \w+\(lora_name=('.*?'),")
# The engine's name for a request is the client's, with a prefix and a number.
_PREFIX, _NUMBER = re.compile(r"^(chat)?cmpl-"), re.compile(r"[-_]\d+$")


def is_log(path: Path) -> bool:
    with contextlib.suppress(BadInput):
        lines = itertools.islice(numbered_lines(path), _SNIFFED_LINES)
        return any(_MARK.search(_COLOUR.sub("", line)) for _, line in lines)
    return False


def _message(line: str) -> str:
    """Take off what a formatter, a terminal or a container's runtime has added."""
    if line.startswith("{"):
        with contextlib.suppress(ValueError):
            fields = json.loads(line)
            return _message(str(fields.get("log") or fields.get("message")).strip())
    line = _COLOUR.sub("", line)
    return line if _MESSAGE.match(line) else _SOURCE.split(line, maxsplit=1)[-1]


class Log:
    """A reply comes after its request, so the replies serve from the second pass."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._replies: dict[int, array[int]] = {}
        """By the line of the prompt."""

    def __iter__(self) -> Iterator[Record | str]:
        state = _Pass(self._replies)
        for number, line in numbered_lines(self._path):
            message = _message(line)
            if match := _MESSAGE.match(message):
                try:
                    yield from state.read(match, message[match.end() :], number)
                except (ValueError, SyntaxError, OverflowError) as problem:
                    raise BadInput(f"{self._path}:{number}", problem) from None
        if not state.lines:
            raise BadInput(self._path, f"this log of vLLM's has no prompt: {CAPTURE}")
        self._replies = state.replies
        for _ in state.salts:
            yield "Requests with a cache_salt that no logged prompt could be given"


class _Pass:
    def __init__(self, known: "dict[int, array[int]]") -> None:
        self.replies: dict[int, array[int]] = {}
        self.lines: dict[str, int] = {}
        """Where the last prompt of each name is."""
        self.salts: set[str] = set()
        """The names of bodies with a salt that no prompt has taken yet."""
        self._known = known
        self._salt_of: dict[str, str] = {}
        self._has_bodies = False
        self._prompts: dict[str, list[int] | None] = {}

    def read(
        self, match: re.Match[str], rest: str, line: int
    ) -> Iterator[Record | str]:
        if match["limit"]:
            raise ValueError(f"--max-log-len cuts this log's prompts: {CAPTURE}")
        if match["body"]:
            yield from self._body(match["body"], rest)
        elif match["prompt"]:
            self._prompts[match["prompt"]] = self._prompt(rest)
        elif match["reply"]:
            yield from self._reply(match["reply"], match["stream"] or "", rest)
        elif match["received"] not in self._prompts:
            yield "Requests whose prompt is not in the log, left out"
        else:
            yield from self._request(match["received"], rest, line)

    def _body(self, name: str, text: str) -> Iterator[str]:
        try:
            body = json.loads(text)
        except ValueError:
            raise ValueError(f"this request's body is cut short: {CAPTURE}") from None
        self._has_bodies = True
        if salt := body.get("cache_salt"):
            self._salt_of[name] = salt
            self.salts.add(name)
        media: list[Any] = []
        bodies.without_media(
            body.get("messages") or body.get("input"), "messages", media
        )
        if media:
            yield "Requests with images or sounds, which the token ids don't tell apart"

    def _prompt(self, rest: str) -> list[int] | None:
        text, _, end = rest.rpartition(", prompt_token_ids: ")
        found = _PROMPT_END.fullmatch(end)
        if not found:
            raise ValueError("this prompt's line is cut short, or split over several")
        if found[1] == "None" or found[2] != "None":
            return None
        ids: list[int] = json.loads(found[1])
        # Text has more characters than tokens, unless one limit has cut both.
        is_unsure = not self._has_bodies and len(ids) > 1 and text != "None"
        if is_unsure and len(ast.literal_eval(text)) == len(ids):
            raise ValueError(f"this prompt is cut at {len(ids):,}: {CAPTURE}")
        return ids

    def _request(self, name: str, rest: str, line: int) -> Iterator[Record | str]:
        ids = self._prompts.pop(name)
        if not rest.startswith(("SamplingParams", "BeamSearchParams")):
            yield "Requests that generate no text, left out"
            return
        if not ids:
            yield "Requests with prompt_embeds, left out"
            return
        if not re.match(r"SamplingParams\(n=1,", rest):
            yield "Requests with n above 1, replayed once"
        if not self._has_bodies:
            yield "Requests whose cache_salt is not logged, taken to have none"
        self.lines[name] = self.lines[re.sub("[-_]0$", "", name)] = line
        own = _PREFIX.sub("", name)
        own = own if own in self._salt_of else _NUMBER.sub("", own)
        self.salts.discard(own)
        adapter = _ADAPTER.search(rest)
        scope = str(adapter and adapter[1]), str(self._salt_of.get(own))
        reply = Reply(list(self._known.get(line, ())) or None)
        yield Record(line, ids, reply, scope=scope)

    def _reply(self, name: str, stream: str, rest: str) -> Iterator[str]:
        if name not in self.lines or rest == "None":
            return
        line, ids = self.lines[name], array("i", ast.literal_eval(rest))
        if "delta" not in stream:
            self.replies.setdefault(line, ids)
            return
        if line not in self.replies:
            yield "Streamed replies, whose tokens are logged only where they had text"
        self.replies.setdefault(line, array("i")).extend(ids)
