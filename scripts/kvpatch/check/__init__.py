"""`check`: running the probes on a vLLM, and judging what they find."""
