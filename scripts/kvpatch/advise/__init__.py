"""`advise`: what the series and each unit would do for one model and its traffic.

`commands` and `launch` run in kvpatch's interpreter. They start `study` in vLLM's,
which forks a `side` for stock and one for patched. Each side builds the `model` on an
imagined `gpu`, and replays the traffic through its own scheduler.
"""
