"""Released names of what is now in `kvpatch.traffic.synthetic`."""

from kvpatch.traffic.synthetic import SESSIONS, SYNTHETIC, synthetic

__all__ = ["SESSIONS", "SYNTHETIC", "synthetic"]
