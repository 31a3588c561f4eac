"""A platform plugin that replaces a constructor keeps at least stock's hits."""

import ast
import importlib
from dataclasses import replace

import pytest
from shadow_engine import STOP_TOKENS, ShadowEngine, text

from kvpatch.sim import Group, Layout
from rig import trees

CORE = "vllm.v1.core"
CLASSES = {
    "Scheduler": "sched.scheduler",
    "KVCacheManager": "kv_cache_manager",
    "KVCacheCoordinator": "kv_cache_coordinator",
    "HybridKVCacheCoordinator": "kv_cache_coordinator",
    "BlockPool": "block_pool",
    "SingleTypeKVCacheManager": "single_type_kv_cache_manager",
    "SlidingWindowManager": "single_type_kv_cache_manager",
    "MambaManager": "single_type_kv_cache_manager",
}


def use_stocks_constructor(name, tree, monkeypatch, file=None):
    """Plugins copy the release's `__init__`, and set it on the class."""
    module = importlib.import_module(f"{CORE}.{file or CLASSES[name]}")
    path = module.__name__.replace(".", "/") + ".py"
    source = ast.parse((trees.stock(trees.pin_of(tree)) / path).read_text())
    (definition,) = (n for n in source.body if getattr(n, "name", None) == name)
    (init,) = (n for n in definition.body if getattr(n, "name", None) == "__init__")
    code = ast.unparse(init).replace("super()", f"super({name}, self)")
    found = {}
    exec(code, vars(module), found)
    monkeypatch.setattr(getattr(module, name), "__init__", found["__init__"])


@pytest.mark.patch("resume-points")
def test_stocks_scheduler_constructor_follows_the_policys_settings(tree, monkeypatch):
    use_stocks_constructor("Scheduler", tree, monkeypatch)
    layout = Layout((Group("full", 128), Group("swa", 128, 512)))

    def system_prompt_hit(layout):
        engine, system = ShadowEngine(layout), [*text(2047), min(STOP_TOKENS)]
        engine.serve(system + text(4000, seed=1), stops_early=True)
        return engine.lookup(system + text(100, seed=2))

    assert system_prompt_hit(layout) == 2048
    assert system_prompt_hit(replace(layout, resume_policy="fixed")) == 0


@pytest.mark.patch("swa-fine-hits")
@pytest.mark.parametrize(
    "names", [*([name] for name in CLASSES), list(CLASSES)], ids=str
)
def test_stocks_constructor_keeps_stocks_hits(names, tree, monkeypatch):
    for name in names:
        use_stocks_constructor(name, tree, monkeypatch)

    engine = ShadowEngine(Layout((Group("full", 816), Group("mamba", 816)), unit=16))
    engine.serve(text(6010), max_tokens=4)
    assert engine.serve(text(6010) + text(100, seed=1)) == 6000

    engine = ShadowEngine(Layout((Group("full", 128), Group("swa", 128, 512))))
    engine.serve(text(6010), max_tokens=4)
    assert engine.serve(text(6010) + text(100, seed=1)) == 5888


@pytest.mark.patch("dflash-unloaded-pages")
def test_stocks_dflash_constructor_keeps_stocks_hits(tree, monkeypatch):
    file = CLASSES["SlidingWindowManager"]
    use_stocks_constructor("DFlashSlidingWindowManager", tree, monkeypatch, file)
    engine = ShadowEngine(Layout((Group("full", 128), Group("dflash", 128, 512))))
    engine.serve(text(6010), max_tokens=4)
    assert engine.serve(text(6010)) == 5888
