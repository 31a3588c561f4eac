"""Stock vLLM beside patched, in figures. See docs/benchmark.md."""
