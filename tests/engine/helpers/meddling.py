"""An engine that a test can interrupt, or break on purpose."""

import uuid

from rig.engine import Engine, Host


class MeddlingHost(Host):
    def abort_after(self, prompt, num_steps):
        """Run a request for some steps, and then end it as a disconnect does."""
        from vllm import SamplingParams

        name = uuid.uuid4().hex
        sampling = SamplingParams(max_tokens=num_steps + 1, detokenize=False)
        self.engine.add_request(name, {"prompt_token_ids": list(prompt)}, sampling)
        for _ in range(num_steps):
            self.engine.step()
        self.engine.abort_request([name])

    def drop_copies(self):
        """Break copy-on-write: the worker is not told of page copies."""
        schedule = self.scheduler.schedule

        def schedule_without_copies(*args, **kwargs):
            output = schedule(*args, **kwargs)
            output.kv_cache_block_copies = None
            return output

        self.scheduler.schedule = schedule_without_copies


class MeddlingEngine(Engine):
    host = MeddlingHost
