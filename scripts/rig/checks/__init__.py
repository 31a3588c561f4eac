"""The stages of scripts/test, and the pool that runs their jobs."""
