"""A router that knows an engine's cache from its KV events alone.

Like llm-d's, it hashes prompts itself, so the engine must use OPTIONS and SEED.
"""

import hashlib
from collections import Counter

import cbor2
import msgspec
import zmq

OPTIONS = {"prefix_caching_hash_algo": "sha256_cbor"}
SEED = "0"


def digest(value):
    return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()


def keys_of(prompt, unit):
    """Return each multiple of the unit, with the key of the prefix that ends there."""
    keys, parent = {}, digest(SEED)
    for end in range(unit, len(prompt) + 1, unit):
        parent = digest((parent, prompt[end - unit : end], None))
        keys[end] = int.from_bytes(parent[-8:], "big")
    return keys


class Subscriber:
    """Listens on loopback. vLLM connects to an endpoint that has no wildcard."""

    def __init__(self):
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.subscribe(b"")
        self.socket.rcvtimeo = 60_000
        self.socket.bind("tcp://127.0.0.1:0")
        self.endpoint = self.socket.last_endpoint.decode()
        self.received = None

    def events_until(self, num_batches):
        """Yield events until as many batches have come as the engine has sent."""
        while self.received != num_batches:
            _, number, payload = self.socket.recv_multipart()
            number = int.from_bytes(number, "big")
            assert self.received in (None, number), "a batch was lost"
            self.received = number + 1
            _, events, *_ = msgspec.msgpack.decode(payload)
            yield from events

    def close(self):
        self.socket.close(linger=0)


class Router:
    def __init__(self, page, unit):
        self.page, self.unit = page, unit
        self.held = Counter()
        self.groups = {}

    def take(self, event):
        if event["type"] == "AllBlocksCleared":
            self.held.clear()
            return
        group = event["group_idx"]
        keys = [(group, key) for key in event["block_hashes"]]
        if event["type"] == "BlockStored":
            window = event.get("kv_cache_spec_sliding_window")
            self.groups[group] = event["kv_cache_spec_kind"], window
            self.held.update(keys)
        else:
            assert all(self.held[key] for key in keys), "removed, but never announced"
            self.held.subtract(keys)

    def predict(self, prompt):
        if not self.groups:
            return 0
        keys = keys_of(prompt[:-1], self.unit)  # The last token is always computed.
        return max(
            (
                hit
                for hit in keys
                if all(
                    self.held[group, keys[end]]
                    for group in self.groups
                    for end in self.ends_needed(group, hit)
                )
            ),
            default=0,
        )

    def ends_needed(self, group, hit):
        """Return the ends of the blocks that a group reads to resume at `hit`."""
        kind, window = self.groups[group]
        if kind == "mamba":
            return [hit]
        first_token = max(hit - window + 1, 0) if window else 0
        first_end = (first_token // self.page + 1) * self.page
        return [*range(first_end, hit, self.page), hit]
