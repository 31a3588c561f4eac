"""Seeded scenarios: a layout and its traffic, as data that any tree can replay.

A scenario leaves out what the imported release can't run. Nothing in it depends on
how a scheduler behaves, so stock and patched get the very same requests.
"""

from dataclasses import dataclass, field, replace

from families import Family
from shadow_connector import Offer, OffloadConnector, PrefillConnector
from shadow_engine import ShadowEngine, image, reply, text

from kvpatch.sim import Group, Layout, Simulator, as_built, min_blocks, traits
from kvpatch.sim.connectors import cpu_offload

MAX_PROMPT = 150
MAX_REPLY = 24
MAX_IMAGE = 14
SHAPES = [
    ("full", "swa"),
    ("swa", "mla", "swa"),
    ("full", "dflash"),
    ("full", "mamba"),
    ("full", "mla", "mamba"),
    ("mamba", "swa"),
    ("full", "mamba", "swa"),
    ("full", "mamba", "dflash"),
]


@dataclass(frozen=True)
class Scenario:
    layout: Layout
    connector: type | None = None
    starts_full: bool = False
    seed: int = 0
    """Decides how many drafts are accepted."""
    script: list = field(default_factory=list, repr=False)
    """(method of the engine, its keyword arguments), in order."""
    connector_settings: dict | None = None
    engine: type = ShadowEngine
    """Takes ShadowEngine's arguments, and has the script's methods."""


def random_layout(rng, shapes=SHAPES):
    """A layout with a unit and a pool that never evicts."""
    kinds = rng.choice(shapes)
    unit = rng.choice([2, 4])
    lookahead = 0 if "dflash" in kinds else rng.choice([0, 0, 1, 3])
    spec_tokens = max(lookahead, rng.choice([0, 0, 3]))
    groups = tuple(
        Group(
            kind,
            page=unit * rng.choice([4, 2, 8] if kind == "mamba" else [4, 1, 2, 3, 8]),
            window=rng.randint(2, 48) if kind in ("swa", "dflash") else 0,
            draft=bool(lookahead) and kind != "mamba" and i > 0,
        )
        for i, kind in enumerate(kinds)
    )
    layout = Layout(
        groups,
        unit,
        num_blocks=2000,
        max_batched_tokens=rng.choice([512, 64, 37, 16]),
        max_model_len=MAX_PROMPT + 2 * MAX_REPLY,
        async_scheduling=rng.choice([False, True]),
        spec_tokens=spec_tokens,
        lookahead=lookahead,
        dcp=rng.choice([1, 1, 1, 2]),
        mamba_checkpoints=rng.choice([False, True]),
        checkpoint_alignment=rng.choice([1, 16]),
        shared_prefix_checkpoint=rng.choice([False, True]),
        marks_draft_groups=rng.choice([False, True]),
        eagle_drop=rng.choice([False, True]),
    )
    if not rng.randint(0, 2):  # As most models have it.
        layout = with_one_page_size(layout, rng.choice([16, 32]))
    layout = within_this_release(layout)
    return replace(layout, retention=rng.choice([0, 0, None, layout.scheduler_block]))


def with_one_page_size(layout, page):
    return replace(layout, groups=tuple(replace(g, page=page) for g in layout.groups))


def without_a_drafter(layout):
    groups = tuple(
        replace(group, draft=False, kind=group.kind.replace("dflash", "swa"))
        for group in layout.groups
    )
    return as_built(replace(layout, groups=groups, spec_tokens=0, lookahead=0))


def within_this_release(layout):
    layout = as_built(layout)
    if not traits.dcp_beside_window and any(group.window for group in layout.groups):
        layout = replace(layout, dcp=1)
    if not traits.eagle_drop:
        return layout
    # No page is shorter than the lookahead to drop. A drafter with the target's
    # shape shares the target's group.
    shared = bool(layout.lookahead) and not any(g.draft for g in layout.groups)
    groups = tuple(
        replace(
            group,
            page=group.page * (1 + (group.page < layout.lookahead)),
            draft=group.draft or (shared and group.kind == "full"),
        )
        for group in layout.groups
    )
    return replace(layout, groups=groups)


def random_model(rng):
    """A layout under any Scheduler subclass, with what its models force or allow."""
    scheduler = rng.choice(["plain"] * 8 + ["diffusion", "prefix_lm"])
    if scheduler not in traits.schedulers:
        scheduler = "plain"
    if scheduler == "diffusion":
        layout = without_a_drafter(random_layout(rng, SHAPES[:2]))
        canvas = rng.choice([4, 8])
        # The budget never cuts a canvas short.
        return replace(
            layout, scheduler=scheduler, spec_tokens=canvas, max_batched_tokens=1024
        )
    if scheduler == "prefix_lm":
        layout = without_a_drafter(random_layout(rng, [("full", "mamba")]))
        return replace(
            with_one_page_size(layout, rng.choice([16, 32])),
            scheduler=scheduler,
            unit=None,
            dcp=1,
            retention=rng.choice([0, None]),
            mamba_checkpoints=True,
            chunked_prefill=False,
            max_batched_tokens=512,
        )
    layout = random_layout(rng)
    if not rng.randint(0, 4):
        layout = replace(layout, chunked_prefill=False, max_batched_tokens=512)
    if not rng.randint(0, 3):
        # Unless a prompt is chunked, the cache must hold all its images at once.
        budget = rng.choice([MAX_IMAGE, 40]) if layout.chunked_prefill else MAX_PROMPT
        if layout.lookahead and traits.eagle_drop:
            # There a drafter that looks into the next image needs both at once.
            budget = max(budget, 40)
        allowed = not layout.has_mamba and layout.lookahead <= 1
        both_ways = rng.choice([False, True]) and allowed
        layout = replace(layout, encoder_budget=budget, bidirectional_images=both_ways)
    return layout


def random_prompt(rng, earlier, images=False):
    """A new text, or an earlier one resent, extended, cut short or forked."""
    base = rng.choice(earlier) if earlier and rng.randint(0, 7) else []
    cut = rng.choice([0, 0, rng.randint(0, 8), rng.randint(0, len(base))])
    prompt = base[: max(len(base) - cut, 0)]
    extra = rng.choice([0, 8, 40]) if prompt else 100
    new = text(rng.randint(not prompt, extra), seed=rng.randint(0, 1 << 20))
    if images and rng.randint(0, 1):
        place = rng.randint(0, len(new))
        new[place:place] = image(rng.randint(3, MAX_IMAGE), rng.randint(0, 1 << 20))
    return (prompt + new)[:MAX_PROMPT]


def random_offer(rng, layout, connector, prompt):
    longest = len(prompt) - max(layout.lookahead, 1)
    if connector is PrefillConnector:
        end, is_async = longest, True
    else:
        grid = rng.choice([layout.scheduler_block, layout.unit or 1])
        end = rng.randint(0, len(prompt)) // grid * grid
        is_async = rng.choice([True, False])
    if not 0 < end <= longest or not rng.randint(0, 2):
        return None
    delay, fails = rng.randint(0, 3), rng.randint(0, 9) == 9
    return Offer(end, is_async, delay, fails and traits.failed_loads)


def random_request(rng, layout, prompt):
    """The arguments of `ShadowEngine.add` that a request's samples have in common."""
    request = {
        "prompt": prompt,
        "max_tokens": rng.randint(1, MAX_REPLY),
        "stops_early": rng.choice([False, False, True]),
    }
    if layout.scheduler == "prefix_lm" and rng.randint(0, 4):
        request["prefix_lm_len"] = min(rng.choice([16, 40, 64, 96]), len(prompt))
    if layout.scheduler == "diffusion" and rng.randint(0, 1):
        request |= {"max_tokens": layout.spec_tokens, "stops_early": False}
        request |= {"diffusion_read_only": True, "diffusion_max_steps": 1}
    return request


def random_script(rng, layout, connector):
    """Bursts, n>1, stop strings, disconnects, next turns and evictions."""
    script, earlier, next_turn, count = [], [], None, 0
    for _ in range(rng.randint(4, 14)):
        prompt = next_turn or random_prompt(rng, earlier, layout.encoder_budget)
        request, next_turn = random_request(rng, layout, prompt), None
        earlier.append(prompt)
        for sample in range(rng.choice([1, 1, 1, 1, 2, 2, 3, 6])):
            seed = rng.choice([0, sample])
            offer = connector and random_offer(rng, layout, connector, prompt)
            script.append(("add", request | {"seed": seed, "offer": offer}))
            count += 1
        chat = prompt + reply(prompt, request["max_tokens"], seed)
        earlier.append(chat)
        mishap = rng.randint(0, 11)
        if mishap < 3:
            # In mid-prefill, in mid-reply or at the end; then the chat goes on.
            ends = rng.randint(1, len(prompt)), rng.randint(len(prompt), len(chat))
            end = (*ends, len(chat))[mishap]
            script.append(("abort_at", {"name": str(count - 1), "position": end}))
            more = text(rng.randint(0, 20), seed=rng.randint(0, 1 << 20))
            next_turn = (chat[: max(end, len(prompt))] + more)[:MAX_PROMPT]
            continue
        script.append(("run", {"num_steps": rng.choice([0, 1, 2, 5, 30])}))
        if mishap == 3:
            script.append(("abort_at", {"name": str(rng.randrange(count))}))
        elif mishap == 4 and not connector:
            script.append(("evict_every_fifth", {"first": rng.randint(0, 5)}))
    return script


def startable(layout, **connect):
    """`layout`, without its unit if this tree refuses that."""
    if layout.has_mamba and layout.retention and not traits.mamba_intervals:
        layout = replace(layout, retention=0)
    try:
        if layout.unit:
            Simulator(replace(layout, num_blocks=2), **connect)
    except ValueError:
        return replace(layout, unit=None)
    return layout


def random_tier(rng):
    """The settings of a CPU tier, which may hold less than one prompt."""
    return cpu_offload(
        rng.choice([6, 16, 40, 2000, 2000]),
        blocks_per_chunk=rng.choice([1, 1, 1, 2, 3]),
        offload_prompt_only=rng.choice([False, True]),
        eviction_policy=rng.choice(["lru", "lru", "arc"]),
        # A release without this setting ignores it.
        sync_load_budget_bytes=rng.choice([0, 0, 1 << 30, 1 << 50]),
    )


def with_boundaries_and_evictions(rng, script, grids):
    """Between a script's calls the device forgets blocks, and an earlier text comes
    again: whole, or cut at or next to the end of a block or a chunk."""
    result, earlier, names = [], [], []
    for method, arguments in script:
        if method == "evict_every_fifth":  # It would take a running load's keys.
            continue
        if method == "abort_at":
            arguments = arguments | {"name": names[int(arguments["name"])]}
        result.append((method, arguments))
        if method == "add":
            names.append(str(len(earlier)))
            prompt, length = arguments["prompt"], arguments["max_tokens"]
            earlier.append(prompt + reply(prompt, length, arguments["seed"]))
            continue
        if not rng.randint(0, 2):
            result.append(("reset_device_cache", {}))
        elif rng.randint(0, 2):
            every = rng.choice([1, 1, 2, 5])
            result.append(
                ("evict_free", {"every": every, "first": rng.randrange(every)})
            )
        if rng.randint(0, 1):
            prompt, grid = rng.choice(earlier)[:MAX_PROMPT], rng.choice(grids)
            end = rng.randint(0, len(prompt)) // grid * grid + rng.choice([0, 0, 0, 1])
            earlier.append(prompt[: end or None])
            result.append(
                ("add", {"prompt": earlier[-1], "max_tokens": rng.randint(1, 4)})
            )
    return result


def with_a_known_drafter(layout, tier):
    """Where no group is marked as the drafter's, some releases choose to load its
    last slots from another continuation, as that costs only accepted drafts."""
    if not layout.eagle_drop or layout.marks_draft_groups:
        return layout
    connector = Simulator(replace(layout, num_blocks=2), **tier).scheduler.connector
    groups = connector.connector_scheduler.config.kv_group_configs
    return replace(layout, marks_draft_groups=not groups[0].is_eagle_group)


def random_offload_scenario(rng, seed, on_preemption=False):
    layout, tier = random_layout(rng), random_tier(rng)
    if rng.randint(0, 1):  # Small and equal pages make the most hits.
        layout = with_one_page_size(layout, layout.unit * rng.choice([2, 3, 4]))
    if on_preemption:
        layout = random_layout(rng, SHAPES[:3])
        del tier["connector_settings"]["offload_prompt_only"]
        tier["connector_settings"]["store_trigger"] = "on_preemption"
    chunk = tier["connector_settings"].get("blocks_per_chunk", 1)
    layout = replace(
        layout,
        unit=rng.choice([None, layout.unit]),
        retention=rng.choice([0, 0, None, None, layout.scheduler_block * chunk]),
        priority=not rng.randint(0, 5),
        kv_events=not rng.randint(0, 3),
    )
    grids = [layout.scheduler_block, *map(layout.span, layout.groups)]
    grids += [grid * chunk for grid in grids]
    script = with_boundaries_and_evictions(rng, random_script(rng, layout, None), grids)
    # Beside a connector, a release that has the EAGLE drop uses it.
    layout = startable(startable(as_built(replace(layout, eagle_drop=True))), **tier)
    layout = with_a_known_drafter(layout, tier)
    if layout.priority or rng.randint(0, 1) or on_preemption:
        spare = rng.choice([0, 2, 10, 40])
        layout = replace(layout, num_blocks=min_blocks(layout) + spare)
    return Scenario(layout, seed=seed, script=script, **tier)


def random_device_scenario(rng, seed):
    layout = random_model(rng)
    connector = rng.choice([None, None, None, OffloadConnector, PrefillConnector])
    if layout.scheduler != "plain":
        connector = None
    if not rng.randint(0, 2) and not connector:
        layout = replace(layout, unit=None)
    if not rng.randint(0, 3):
        limit = 24 * (layout.chunked_prefill and layout.scheduler == "plain")
        layout = replace(layout, priority=True, chunk_limit=limit)
    layout = replace(layout, kv_events=not rng.randint(0, 2))
    script = random_script(rng, layout, connector)
    layout, starts_full = startable(layout), False
    if layout.priority or rng.randint(0, 1):
        spare, starts_full = rng.choice([0, 0, 2, 10, 40]), not rng.randint(0, 2)
        layout = replace(layout, num_blocks=min_blocks(layout) + spare)
    return Scenario(layout, connector, starts_full, seed, script)


FAMILIES = (
    Family("device", 0, random_device_scenario, 400),
    Family("offload", 1_000_000, random_offload_scenario, 100),
)
