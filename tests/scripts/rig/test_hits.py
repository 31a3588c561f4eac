"""The check of a new release's hits against the last one's."""

import pytest

from rig.checks import hits


@pytest.mark.parametrize(
    "old, new, patched, passes",
    [
        (8, 8, 8, True),
        (8, 0, 8, True),
        (8, 0, 0, False),
        (0, 8, 0, False),
        (-1, -1, -1, False),
    ],
)
def test_the_series_must_hit_as_much_as_either_stock(
    monkeypatch, old, new, patched, passes
):
    monkeypatch.setattr(hits, "_hits_on", lambda hit: {"resent": hit})
    result = hits.check(old, new, patched)
    assert (not result.failures) == passes
    assert result.notes == [f"the new stock hits less in {int(new < old)}"]


def test_each_case_is_served(tree):
    assert hits._hits()["full, sparse, resent"] == 3584
