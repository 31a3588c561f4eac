# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive resume policy.

Full attention caches every block. A hit also needs the sliding windows, the Mamba
states and any partial block at its end: a *resume point*. Points are heavy, so this
package decides which to keep. In the order in which to read it:

    points         What a point is, and the ranks that share out the room.
    geometry       Which blocks a hit at a position needs.
    planning       Pure rules: a request's points, and their ranks.
    history        The points of recent requests, evicted or not.
    conversations  Rules that find a request's last turn, and its habits.
    measuring      How deep in the LRU points lie, and so each rank's best limit.
    keeping        Holds each rank to its limit.
    store          The few calls that the above make on a cache.
    tracker        Takes each request through those parts, for one store.
    adaptive       Connects a tracker to the GPU's pool. Each CPU tier has one too.
"""
