"""Runs vLLM's sources, tests and engine on a CPU. See docs/testing.md."""
