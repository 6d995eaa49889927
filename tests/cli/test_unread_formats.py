import pytest

from tests.storing import checkpoint, floats


@pytest.mark.parametrize("steps", [("m/1", "m/2"), ("m/1", "m/3"), ("m/3", "m/1"), ("m/1", "m/2", "--json")])
def test_diff_refuses_a_step_that_is_not_read_and_says_why(user, steps):
    user.save({f"m/step-{n}.msgpack": bytes([n]) * 5000 for n in (1, 2)})
    user.save({"m/step-3.safetensors": checkpoint(w=floats(0, 4))})
    error = user.run("diff", *steps, code=6)
    assert "m/1 has no tensors to compare: step-1.msgpack is in no format that ckptfs reads" in error
