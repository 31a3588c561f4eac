"""A client of vLLM's completions API, for greedy tokens with their logprobs."""

import json
import math
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kvpatch.errors import UsageError
from kvpatch.verify.script import Reply, Tokens, new_salt
from kvpatch.verify.transport import Body, Refused, Transport, in_background, one_line

TOP_LOGPROBS = 10
_IMPOSSIBLE = -9999.0  # vLLM's own stand-in for the logarithm of 0.


class Client:
    """Raises KvpatchError whenever the server is down, slow, refuses or is no vLLM."""

    def __init__(
        self,
        url: str,
        model: str | None = None,
        timeout: float = 120,
        time_limit: float = math.inf,
    ) -> None:
        self._http = Transport(url, timeout, time_limit)
        self.name = self._http.name
        lengths = self._http.call("/v1/models", _read_lengths)
        self.model = model or next(iter(lengths))
        if self.model not in lengths:
            choices = one_line(" or ".join(lengths))
            raise UsageError(f"{self.name} has no {model}: use --model {choices}")
        # An adapter states none, and has that of its base model.
        self.max_length = lengths[self.model] or max(lengths.values()) or math.inf
        self._states_hits = False

    def cache_configs(self) -> list[dict[str, str]]:
        """Return each engine's CacheConfig; none if the server hides /metrics."""
        rows = re.findall(r"(?m)^vllm:cache_config_info\{(.*)\}", self._metrics())
        configs = (dict(re.findall(r'\b(\w+)="([^"]*)"', row)) for row in rows)
        return list({config.get("engine"): config for config in configs}.values())

    def tokenize(self, text: str) -> Tokens:
        """Return the text's tokens; none if the server has no tokenizer."""
        payload = {"model": self.model, "prompt": text, "add_special_tokens": False}
        with suppress(Refused):
            return self._http.call("/tokenize", _read_tokens, payload)
        return []

    def complete(
        self,
        prompts: Sequence[Tokens],
        count: int,
        salt: str | None = None,
        engine: int = 0,
    ) -> list[Reply]:
        """Decode `count` tokens. The prompts reach the engine of that rank at once."""
        payload = {
            "model": self.model,
            "prompt": prompts,
            "cache_salt": salt,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": TOP_LOGPROBS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"X-data-parallel-rank": str(engine)}
        needs_counters = len(prompts) == 1 and not self._states_hits
        before = self._counters() if needs_counters else None
        read = partial(self._read_replies, prompts)
        replies = self._http.call("/v1/completions", read, payload, headers)
        if not all(len(r.logprobs) == len(r.tokens) == count for r in replies):
            raise self._http.failure(
                f"did not stream {count} token ids with their logprobs: "
                "give the URL of vLLM itself, and look at its log"
            )
        if replies[0].hit is not None:
            self._states_hits = True
        elif before and (after := self._counters()):
            queries, hits = map(operator.sub, after, before)
            is_ours_alone = queries == len(prompts[0]) and 0 <= hits <= queries
            replies[0].hit = int(hits) if is_ours_alone else None
        return replies

    def cold(
        self, prompts: Sequence[Tokens], count: int, engine: int = 0
    ) -> list[Reply]:
        """Send the prompts at the same time, each under a salt of its own."""
        calls = (
            partial(self.complete, [p], count, new_salt(), engine) for p in prompts
        )
        futures = [in_background(call) for call in calls]
        return [future.result()[0] for future in futures]

    def _read_replies(self, prompts: Sequence[Tokens], body: Body) -> list[Reply]:
        replies = [Reply() for _ in prompts]
        for event in re.finditer(rb"(?m)^data: (\{.*)", body.content):
            chunk = json.loads(event[1])
            if "error" in chunk:
                raise self._http.refusal(500, event[1])
            details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
            if (hit := details.get("cached_tokens")) is not None:
                if not 0 <= operator.index(hit) <= max(map(len, prompts)):
                    raise ValueError("a hit outside the prompt")
                replies[0].hit = hit
            for choice in chunk["choices"]:
                seconds = body.seconds_until(event.end())
                _extend(replies[choice["index"]], choice, seconds)
        return replies

    def _metrics(self) -> str:
        with suppress(Refused):
            return self._http.call("/metrics", lambda body: body.content.decode())
        return ""

    def _counters(self) -> tuple[float, float] | None:
        """Return the tokens that the server has looked up, and those that it found."""
        text = self._metrics()

        def total(name: str) -> float:
            return sum(map(float, re.findall(rf"(?m)^vllm:{name}\{{.*\}} (\S+)", text)))

        with suppress(ValueError):
            if "vllm:prefix_cache_hits_total" in text:
                # A connector's hits count too, since it may ignore the salt.
                hits = total("(?:external_)?prefix_cache_hits_total")
                return total("prefix_cache_queries_total"), hits
        return None


def _read_lengths(body: Body) -> dict[str, int]:
    first, *rest = json.loads(body.content)["data"]
    return {
        str(model["id"]): operator.index(model.get("max_model_len") or 0)
        for model in (first, *rest)
    }


def _read_tokens(body: Body) -> Tokens:
    return list(map(operator.index, json.loads(body.content)["tokens"]))


def _extend(reply: Reply, choice: dict[str, Any], seconds: float) -> None:
    if not reply.tokens:
        reply.seconds = seconds
    reply.tokens += map(operator.index, choice.get("token_ids") or [])
    for step in (choice.get("logprobs") or {}).get("top_logprobs") or []:
        if step:
            reply.logprobs.append({t: _logprob(value) for t, value in step.items()})


def _logprob(value: float | None) -> float:
    is_number = value is not None and math.isfinite(value)  # A NaN arrives as null.
    return float(value or 0) if is_number else _IMPOSSIBLE
