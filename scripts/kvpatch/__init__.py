"""Apply, verify and maintain the KV-cache patch series for vLLM."""

__version__ = "0.4.0"
