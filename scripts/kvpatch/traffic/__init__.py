"""Traffic to replay: recorded or synthetic, and the yardsticks to judge it by.

`trace.load` reads a file, `synthetic.synthetic` makes a built-in workload, and both
give a `calls.Workload`. Reading a trace needs msgspec and numpy, which come with
vLLM, so it happens in vLLM's interpreter. The rest needs only the standard library.
"""
