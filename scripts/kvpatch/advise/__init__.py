"""`advise`: what the series and each unit would do for one model and its traffic.

`commands` runs in kvpatch's interpreter, and starts `study` in vLLM's. That forks two
`sides`, stock and patched. Each builds the `model` on an imagined `gpu`, and runs the
`trials` through its own scheduler. The `findings` come back to be put in `wording`.
"""
