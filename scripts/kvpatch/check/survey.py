"""What a deployment has, by the target as it is. This runs in vLLM's interpreter."""

from collections.abc import Iterator
from typing import Any

from kvpatch.advise import description, model, trials
from kvpatch.advise.deployment import Deployment
from kvpatch.advise.job import Job
from kvpatch.check import reach
from kvpatch.side import Side
from kvpatch.sim.layers import spec_of
from kvpatch.traffic.flags import parse_flags


def survey(job: Job) -> Iterator[dict[str, Any]]:
    yield Side().submit(_survey, job).result()


def _survey(job: Job) -> dict[str, Any]:
    trials.import_vllm(job.root, {}, job.model.device)
    assert job.model.name is not None
    args = parse_flags(job.model.name, job.model.flags, strict=True)
    deployment = Deployment(job.model, args)
    layout, config = deployment.layout, deployment.config
    specs = map(spec_of, model.layer_caches(config).values())
    return {
        "layout": description.groups_text(layout.groups),
        "met": sorted(reach.met_by(layout, specs, config, args)),
        "scheduler_cls": args.scheduler_cls,
    }
