"""What a fault may need of a deployment, as `check` words it.

A probe lists one only if the fault's code can't run without it.
"""

CACHING = "prefix caching"
PARTIAL = "hits inside a block"
MAMBA = "Mamba layers"
WINDOW = "a sliding window"
CHUNKED = "chunked-local attention"
MLA = "MLA layers"
TWO_FULL = "two full-attention groups"
DRAFTER = "speculative decoding"
DRAFT_KV = "an EAGLE, MTP or DFlash drafter"
CONNECTOR = "a KV connector"
DCP = "decode context parallelism"
PRIORITY = "priority scheduling"
OVERLAP = "async scheduling"
EVENTS = "KV events"
THRESHOLD = "a long-prefill threshold"
