"""Interfaces of 0.1.0, as adapters over today's code.

`kvpatch.moved` gives them their old import names. Nothing else in kvpatch uses them.
"""
