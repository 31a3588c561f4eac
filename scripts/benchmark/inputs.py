"""Released names of what is now in `kvpatch.traffic.files`."""

from kvpatch.traffic.files import BadInput, numbered_lines

__all__ = ["BadInput", "numbered_lines"]
