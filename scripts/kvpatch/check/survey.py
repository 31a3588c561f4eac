"""What a deployment lacks, by the target as it is. This runs in vLLM's interpreter."""

from typing import Any

from kvpatch.advise import description, model
from kvpatch.advise.deployment import Deployment
from kvpatch.advise.job import Job
from kvpatch.advise.side import Side, import_vllm
from kvpatch.check import reach


def survey(job: Job) -> dict[str, Any]:
    return Side().submit(_survey, job).result()


def _survey(job: Job) -> dict[str, Any]:
    import_vllm(job.root, {}, job.model.device)
    assert job.model.name is not None
    args = model.parse_flags(job.model.name, job.model.flags, strict=True)
    deployment = Deployment(job.model, args)
    config, layout = deployment.config, deployment.layout
    drafter = config.speculative_config
    has_draft_model = drafter and drafter.method not in model.DRAFTERS_WITH_NO_MODEL
    lacking = reach.lacks(layout, args, config.model_config.use_mla, has_draft_model)
    return {
        "layout": description.groups_text(layout.groups),
        "lacks": lacking,
        "scheduler_cls": args.scheduler_cls,
    }
