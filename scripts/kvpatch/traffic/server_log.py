"""vLLM's own request log, which holds each prompt and reply as token ids."""

import ast
import bisect
import json
import re
from collections.abc import Collection, Iterator

import msgspec

from kvpatch.traffic import log_lines
from kvpatch.traffic.files import BadInput, Ledger, numbered_lines
from kvpatch.traffic.records import Record, Reply, Scope, TokenIds

CAPTURE = (
    "start the server with VLLM_LOGGING_LEVEL=DEBUG and --enable-log-requests "
    "--enable-log-outputs, and without --max-log-len"
)
# Each group has its method, `_on_NAME`.
_MESSAGE = re.compile(
    r"Request (?P<body>\S+) JSON body: "
    r"|Request (?P<prompt>\S+) details: prompt: "
    r"|Received request (?P<request>\S+): params: "
    r"|Generated response (?P<delta>\S+) \(streaming delta\) details: \w+: "
    r"|Generated response (?P<reply>\S+)(?: \([a-z ]+\))? details: \w+: "
    r"|non-default args: (?P<flags>.*)"
    r"|[\w ]+: Avg prompt throughput: .*, Prefix cache hit rate: (?P<rate>\d+\.\d)%"
)
_EXTERNAL_RATE = re.compile(r"External prefix cache hit rate: (\d+\.\d)%")
_RATE_WINDOW = 1000
"""vLLM logs the hit rate of so many of its last requests."""
_SHORTEST_CUT = 64
"""A shorter prompt may well have a token for each character."""
_ADAPTER = re.compile(r"lora_request: \w+\(lora_name=('.*?'),")
_MAX_TOKENS = re.compile(r" max_tokens=(\d{1,10})")
_MEDIA = re.compile('"type": ?"(input_)?(image|audio|video|file|document)')
# The engine's name for a request is the client's, with a prefix and a number.
_PREFIX, _NUMBER = re.compile(r"^(chat)?cmpl-"), re.compile(r"[-_]\d+$")
_IDS = msgspec.json.Decoder(TokenIds | None)


class _Request(msgspec.Struct, gc=False):
    line: int
    """Of its prompt."""
    scope: Scope
    max_tokens: int | None
    reply_lines: list[int]
    is_ambiguous: bool = False
    """Another with its name was still waiting for a reply."""


class ServerLog:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._requests: list[_Request] = []
        self._by_name: dict[str, _Request] = {}
        self._prompts: dict[str, tuple[int, list[int] | None]] = {}
        """Those that no request has taken yet, with their lines."""
        self._salts: dict[str, str] = {}
        self._untaken_salts: dict[str, int] = {}
        self._has_bodies = False
        self._is_uncut = False
        self._longest = 0, "None", 0
        """A prompt's tokens, its text as it is logged, and its line."""
        self._rates: list[tuple[int, float]] = []
        """Each hit rate, after the number of requests before it."""

    def scan(self) -> Iterator[Record]:
        """Yield every request, without its reply."""
        ledger = self._ledger
        for line, text in numbered_lines(ledger.path):
            ledger.line, message = line, log_lines.message(text)
            if match := _MESSAGE.match(message):
                name, rest = match[match.lastindex or 0], message[match.end() :]
                if record := getattr(self, f"_on_{match.lastgroup}")(name, rest):
                    yield record
        if not self._requests:
            raise BadInput(ledger.path, f"this log of vLLM's has no prompt: {CAPTURE}")
        self._check_for_a_cut()
        for line, _ in self._prompts.values():
            ledger.remark("Prompts with no `Received request` line, left out", line)
        for line in self._untaken_salts.values():
            ledger.remark("Requests whose cache_salt matches no logged prompt", line)

    def fetch(self, entries: Collection[int]) -> Iterator[Record]:
        """Yield those requests of the scan, with their replies."""
        ledger = self._ledger
        requests = {entry: self._requests[entry] for entry in sorted(entries)}
        wanted = {n for r in requests.values() for n in (r.line, *r.reply_lines)}
        ids = {}
        for line, text in numbered_lines(ledger.path):
            if line in wanted:
                logged = log_lines.message(text).rpartition("_token_ids: ")[2]
                ledger.line = line
                ids[line] = _token_ids(logged.partition(", prompt_embeds")[0])
        for entry, request in requests.items():
            prompt = ids[request.line]
            tokens = [token for n in request.reply_lines for token in ids[n]]
            reply = Reply(tokens, cut_off=len(tokens) == request.max_tokens)
            if (rate := self._rate_of(entry)) is not None:
                reply.cached = rate * len(prompt)
            yield Record(
                prompt, reply, scope=request.scope, entry=entry, line=request.line
            )

    def _rate_of(self, entry: int) -> float | None:
        """Return the last hit rate that counts this request."""
        after = bisect.bisect(self._rates, entry + _RATE_WINDOW, key=lambda x: x[0])
        requests, rate = self._rates[after - 1] if after else (0, None)
        return rate if requests > entry else None

    def _on_rate(self, percent: str, rest: str) -> None:
        rate = float(percent) / 100
        if external := _EXTERNAL_RATE.search(rest):
            rate += (1 - rate) * float(external[1]) / 100
        self._rates.append((len(self._requests), rate))

    def _on_flags(self, flags: str, _: str) -> None:
        if re.search(r"'max_log_len': \d", flags):
            raise ValueError(f"--max-log-len cuts this log's prompts: {CAPTURE}")
        self._is_uncut = True

    def _on_body(self, name: str, text: str) -> None:
        if not (text.startswith("{") and text.endswith("}")):
            raise ValueError(f"this body is cut short, or no JSON object: {CAPTURE}")
        self._has_bodies = True
        if '"cache_salt"' in text and (salt := json.loads(text).get("cache_salt")):
            self._salts[name] = str(salt)
            self._untaken_salts[name] = self._ledger.line
        if _MEDIA.search(text):
            remark = "Requests with images or sounds, which token ids don't tell apart"
            self._ledger.remark(remark)

    def _on_prompt(self, name: str, rest: str) -> None:
        text, _, end = rest.rpartition(", prompt_token_ids: ")
        logged, _, embeds = end.partition(", prompt_embeds shape: ")
        if not (text and embeds.endswith(".")):
            raise ValueError("this prompt's line is cut short, or split over several")
        ids = _token_ids(logged) if embeds == "None." else []
        if len(ids) > self._longest[0]:
            self._longest = len(ids), text, self._ledger.line
        self._prompts[name] = self._ledger.line, ids

    def _check_for_a_cut(self) -> None:
        """Text has more characters than tokens, unless one limit has cut both."""
        tokens, text, self._ledger.line = self._longest
        if self._is_uncut or self._has_bodies or _characters(text) != tokens:
            return
        if tokens >= _SHORTEST_CUT:
            raise ValueError(f"this prompt is cut at {tokens:,}: {CAPTURE}")
        remark = "Prompts of one token a character, taken as whole and not as cut"
        self._ledger.remark(remark)

    def _on_request(self, name: str, rest: str) -> Record | None:
        line, ids = self._prompts.pop(name, (0, None))
        is_generative = rest.startswith(("SamplingParams", "BeamSearchParams"))
        if not (is_generative and ids):
            self._by_name.pop(name, None)
            kind = "whose token ids are not in the log, or that have prompt_embeds"
            kind = kind if is_generative else "that generate no text"
            self._ledger.remark(f"Requests {kind}, left out")
            return None
        if not rest.startswith("SamplingParams(n=1,"):
            self._ledger.remark("Requests with n above 1, replayed once")
        limit = _MAX_TOKENS.search(rest)
        request = _Request(
            line, self._scope(name, rest), int(limit[1]) if limit else None, []
        )
        if (namesake := self._by_name.get(name)) and not namesake.reply_lines:
            request.is_ambiguous = True
        self._by_name[name] = request
        if name.endswith(("-0", "_0")):
            self._by_name[name[:-2]] = request
        self._requests.append(request)
        return Record(ids, Reply(), scope=request.scope, entry=len(self._requests) - 1)

    def _scope(self, name: str, params: str) -> Scope:
        salt = None
        if self._salts:
            own = _PREFIX.sub("", name)
            own = own if own in self._salts else _NUMBER.sub("", own)
            self._untaken_salts.pop(own, None)
            salt = self._salts.get(own)
        if not self._has_bodies:
            remark = "Requests whose cache_salt is not logged, taken to have none"
            self._ledger.remark(remark)
        adapter = None if params.endswith(": None.") else _ADAPTER.search(params)
        return Scope(adapter and adapter[1], salt)

    def _on_reply(self, name: str, ids: str, is_delta: bool = False) -> None:
        request = self._by_name.get(name)
        if request is None or ids == "None":
            return
        if request.is_ambiguous:
            self._ledger.remark("Replies to an id that two requests share, left out")
        elif is_delta or not request.reply_lines:
            request.reply_lines.append(self._ledger.line)

    def _on_delta(self, name: str, ids: str) -> None:
        if name in self._by_name and not self._by_name[name].reply_lines:
            remark = (
                "Streamed replies, whose tokens are logged only where they had text"
            )
            self._ledger.remark(remark)
        self._on_reply(name, ids, is_delta=True)


def _token_ids(text: str) -> list[int]:
    """They are logged as a list, a tuple or None."""
    if text.startswith("("):
        text = f"[{text.strip('(,)')}]"
    try:
        return _IDS.decode("null" if text == "None" else text) or []
    except msgspec.DecodeError as problem:
        raise ValueError(f"these are not token ids: {problem}") from None


def _characters(logged: str) -> int | None:
    try:
        return len(ast.literal_eval(logged)) if logged[0] in "'\"" else None
    except SyntaxError:
        raise ValueError("this prompt's text is not a Python string") from None
