from hypothesis import example, given, settings
from hypothesis import strategies as st

from ckptfs.catalog.escapes import SHORTENED, escape, unescape


@settings(derandomize=True, max_examples=300, database=None)
@given(st.text("%2F~./\0\n\x85é\udc80a", max_size=8) | st.text(max_size=300))
@example("")
@example("%")
@example("é" * 200)
def test_any_name_becomes_a_visible_file_name_and_comes_back(name):
    escaped = escape(name)
    assert 0 < len(escaped.encode()) <= 255 - len(".safetensors")
    assert escaped[0] != "." and not set(escaped) & {"/", "\0", "\n", "\x85"}
    assert SHORTENED in escaped or unescape(escaped) == name


def test_ordinary_names_are_left_alone():
    for name in ("h.0.attn.weight", "arg:fc1_bias", "top 5%", "größe"):
        assert escape(name) == name


def test_long_names_that_differ_only_at_the_end_stay_apart():
    assert escape("x" * 300 + "a") != escape("x" * 300 + "b")
