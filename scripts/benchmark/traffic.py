"""Released names of what is now in `kvpatch.traffic.calls`."""

from kvpatch.traffic.calls import Call, Match, Run, Workload, longest_matches

__all__ = ["Call", "Match", "Run", "Workload", "longest_matches"]
