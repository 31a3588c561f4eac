"""The only code that knows a pin's API. Importing a submodule imports vLLM."""
