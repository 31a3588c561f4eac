"""Layouts that users write."""

import pytest

from benchmark import layouts
from kvpatch.advise import description
from kvpatch.sim import Group, Layout
from kvpatch.traffic.files import BadInput

TEXT = """\
# One full group and two sliding ones.
full page=256
swa page=128 window=512 count=2  # per 6 layers
unit=32 async_scheduling=true
"""
SLIDING = Group("swa", 128, 512)
LAYOUT = Layout((Group("full", 256), SLIDING, SLIDING), 32, async_scheduling=True)


def load(argument, dense=False):
    name, described = layouts.describe(argument, dense)
    return name, described.layout


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.upper().replace("=", " = ").replace(" ", "\t").encode(),
    ],
    ids=["plain", "windows", "capitals-and-tabs"],
)
def test_a_file_gives_a_layout_with_its_name(tmp_path, data):
    path = tmp_path / "mine.txt"
    path.write_bytes(data)
    assert load(str(path)) == ("mine", LAYOUT)


def test_a_description_can_stand_on_the_command_line():
    text = "full page=256; swa page=128 window=512 count=2; unit=32 async_scheduling=1"
    assert load(text) == (text, LAYOUT)


@pytest.mark.parametrize(
    ("setting", "dense_by_default", "retention"),
    [
        ("", False, 0),
        ("", True, None),
        ("retention=0", True, 0),
        ("retention=dense", False, None),
    ],
)
def test_retention_is_the_default_of_the_release_unless_set(
    setting, dense_by_default, retention
):
    _, layout = load(f"swa page=16 window=64; {setting}", dense_by_default)
    assert layout.retention == retention


def test_two_files_of_one_name_are_both_kept(tmp_path):
    paths = [tmp_path / "mine.a", tmp_path / "mine.b"]
    for path, page in zip(paths, (16, 32), strict=True):
        path.write_text(f"full page={page}")
    found = layouts.describe_all(map(str, paths), dense=False).values()
    assert [x.layout.groups[0].page for x in found] == [16, 32]


@pytest.mark.parametrize("name", layouts.NAMED)
def test_each_named_layout_is_a_hybrid(name):
    assert len({group.kind for group in load(name)[1].groups}) > 1


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("linear page=16", "`linear` is neither a kind of group"),
        ("swa page=16", "needs window="),
        ("mamba page=16 window=4", "takes no window="),
        ("mamba", "needs page="),
        ("full page=1,024", "in digits alone"),
        ("full page=0", "1 or more"),
        ("units=16", "`units=16` sets none of unit, "),
        ("unit=16 unit=32", "unit is set twice"),
        ("kv_events=maybe", "kv_events=true or"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, line, problem):
    path = tmp_path / "mine.txt"
    path.write_text(f"full page=16\n\n{line}\n")
    with pytest.raises(BadInput, match=f"mine.txt:3: .*{problem}"):
        load(str(path))


def test_an_unknown_name_gets_the_known_ones():
    with pytest.raises(BadInput, match="no such file, nor one of qwen, "):
        load("gemma-5")


def test_settings_alone_are_no_layout():
    with pytest.raises(BadInput, match="no group"):
        description.parse("mine", [(1, "unit=16")], dense=False)
