"""A --scheduler-cls that tells the worker of no page copy while a file exists."""

import os

from vllm.v1.core.sched.scheduler import Scheduler


class Copyless(Scheduler):
    def schedule(self, *args, **kwargs):
        output = super().schedule(*args, **kwargs)
        if os.path.exists(os.environ["DROP_COPIES_WHILE"]):
            output.kv_cache_block_copies = None
        return output
