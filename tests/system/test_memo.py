import pytest

from ckptfs.system.memo import Memo


def test_the_least_recently_used_is_forgotten_and_an_oversized_value_stays():
    memo, computed = Memo(2), []
    for key in ["a", "b", "a", "c", "a", "b", "large", "large"]:
        memo.get(key, lambda key=key: computed.append(key) or key, len)
    assert computed == ["a", "b", "c", "b", "large"]


def test_an_error_is_not_kept():
    memo = Memo(10)
    with pytest.raises(ZeroDivisionError):
        memo.get("key", lambda: 1 / 0, int)
    assert memo.get("key", lambda: 1, int) == 1
