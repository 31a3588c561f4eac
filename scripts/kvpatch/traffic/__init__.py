"""Traffic to replay: recorded or synthetic, and the yardsticks to judge it by.

`trace.load` reads a file, `synthetic.synthetic` makes a built-in workload, and both
give a `calls.Workload`. Reading a trace needs ijson, msgspec and numpy, which come
with vLLM, and one that holds text needs vLLM itself, whose API server renders it.
"""
