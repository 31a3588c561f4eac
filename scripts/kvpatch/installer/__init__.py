"""`list`, `apply`, `status` and `revert`: patching a user's vLLM."""
