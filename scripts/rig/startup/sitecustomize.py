"""Gives the overlay to every interpreter that a run starts, vLLM's own too."""

from rig import overlay

overlay.install()
