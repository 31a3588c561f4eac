"""Probes written for 0.1.0 still run."""

from kvpatch.probes.config import make_config
from kvpatch.probes.engine import Engine, Stalled
from kvpatch.probes.layers import full, mamba, plan, sliding, specs_in

from kvpatch.probes.hit_faults import partial_hit_stall
from kvpatch.probes.registry import crash


def test_the_documented_probe_agrees_with_todays():
    engine = Engine(full(16), mamba(16), unit=4, blocks=6)
    engine.prefill(range(41), [32, 8])
    assert engine.hit(range(41)) == 40
    with crash(Stalled) as crashed:
        engine.run(range(41))
    assert crashed.seen[0] == partial_hit_stall.run()[0]


def test_keywords_and_derived_values_reach_vllm():
    engine = Engine(full(16), max_num_batched_tokens=40)
    engine.run(range(100))
    assert engine.chunk_ends == {40, 80, 100}
    assert make_config(num_speculative_tokens=2).num_speculative_tokens == 2


def test_layers_are_planned():
    groups = plan({"a": full(16), "b": sliding(16, 128)})
    assert sorted(group.layer_names for group in groups) == [["a"], ["b"]]
    assert specs_in(groups)["b"].block_size == 16
