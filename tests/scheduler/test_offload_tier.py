"""What comes back from the CPU, at real sizes, with the real connectors."""

import pytest

from kvpatch.sim import Group, Layout, Simulator, hybrid, step_result
from kvpatch.sim.connectors import cpu_offload

SMALL_GEMMA = Group("full", 32), *[Group("swa", 16, 1024)] * 5
SMALL_DFLASH = (
    *[Group("full", 2176)] * 2,
    *[Group("mamba", 2176)] * 6,
    Group("dflash", 128, 2048),
)


def text(name, length):
    return range(100_000 * name, 100_000 * name + length)


def hits_from_the_cpu(simulator, first, then):
    for prompt in first:
        simulator.serve(prompt)
    hits = []
    for prompt in then:
        assert simulator.scheduler.reset_prefix_cache()
        hits.append(simulator.serve(prompt))
    return hits


@pytest.mark.patch("offload-window-tails")
def test_documents_come_back_beside_dflash():
    """With no flag, this layout's unit is the drafter's block."""
    simulator = Simulator(Layout(SMALL_DFLASH, spec_tokens=3), **cpu_offload(293))
    documents = [text(name, 23_500) for name in range(3)]
    assert hits_from_the_cpu(simulator, documents, documents) == [23_424] * 3


@pytest.mark.patch("offload-window-tails")
@pytest.mark.parametrize("drafter", ["swa", "dflash"])
@pytest.mark.parametrize("has_mamba", [False, True])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_hit_lands_on_the_unit(drafter, has_mamba, checkpoints):
    groups = [g for g in hybrid(816, drafter) if has_mamba or g.kind != "mamba"]
    layout = Layout(tuple(groups), 16, spec_tokens=3, mamba_checkpoints=checkpoints)
    simulator = Simulator(layout, **cpu_offload(200))
    then = text(0, 9500), text(0, 12_000)
    assert hits_from_the_cpu(simulator, then[:1], then) == [9488, 9488]


@pytest.mark.patch("offload-resume-points")
@pytest.mark.parametrize("policy, warm", [("adaptive", 32), ("fixed", 29)])
def test_a_turn_that_replaces_the_last_tokens_hits(policy, warm):
    layout = Layout(SMALL_GEMMA, resume_policy=policy)
    simulator = Simulator(layout, **cpu_offload(40_000))
    chats = [text(name, 3000 + name) for name in range(32)]
    turns = [[*chat[:-4], *[7] * 50] for chat in chats]
    assert sum(hit > 2900 for hit in hits_from_the_cpu(simulator, chats, turns)) == warm


@pytest.mark.patch("offload-window-tails")
@pytest.mark.parametrize("drafter", ["swa", "dflash"])
@pytest.mark.parametrize("ending", ["fails", "is recomputed", "is aborted"])
def test_a_late_load_that_is_given_up_leaves_no_key(drafter, ending):
    layout = Layout(hybrid(32, drafter, 40), 4, spec_tokens=3)
    simulator = Simulator(layout, **cpu_offload(100))
    scheduler, worker = simulator.scheduler, simulator.worker
    scheduler.recompute_kv_load_failures = ending == "is recomputed"
    simulator.serve(text(0, 110))
    assert scheduler.reset_prefix_cache()

    request = simulator.add(text(0, 110))
    output = scheduler.schedule()
    result = worker.execute(output)
    report, result.kv_connector_output = result.kv_connector_output, None
    scheduler.update_from_output(output, result)
    assert request.num_computed_tokens == 108
    simulator.step()
    assert not any(block.block_hash for block in simulator.pool.blocks)

    if ending == "is aborted":
        simulator.abort(request)
    jobs = report.kv_connector_worker_meta
    jobs.failed_jobs, report.failed_recving = (
        set(jobs.completed_jobs),
        {request.request_id},
    )
    output = scheduler.schedule()
    scheduler.update_from_output(output, step_result({}, report))
    assert not any(block.block_hash for block in simulator.pool.blocks)
    simulator.drain()
    if ending == "is recomputed":
        assert simulator.hits[request.request_id] == 0
    else:
        assert not any(block.block_hash for block in simulator.pool.blocks)
