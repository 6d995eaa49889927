"""Translation of arrays that are in no file."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.adapters.arrays import from_numpy, to_numpy
from ckptfs.adapters.translation.map_file import Rule, parse
from ckptfs.adapters.translation.translate import Unsettled, Weights, translate
from ckptfs.errors import FormatError, UsageError


def made(shapes, dtype="f4"):
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def run(source, template, mapping=""):
    weights = [Weights([from_numpy(*item) for item in side.items()]) for side in (source, template)]
    done = translate(*weights, parse(mapping))
    return {array.name: to_numpy(array) for array in done.arrays}, done.mapping


def dense(*names, shape=(3, 3)):
    return made({f"{name}.{role}": size for name in names for role, size in (("weight", shape), ("bias", shape[:1]))})


@settings(derandomize=True, max_examples=40, deadline=None)
@given(*[st.sets(st.integers(0, 120), min_size=4, max_size=4)] * 2)
def test_numbered_layers_match_in_order_even_where_the_file_sorts_them_as_text(ours, theirs):
    source = dict(sorted(dense(*(f"net.{number}" for number in ours)).items()))
    result, _ = run(source, dense(*sorted(theirs)))
    for our, their in zip(sorted(ours), sorted(theirs), strict=True):
        assert np.array_equal(result[f"{their}.weight"], source[f"net.{our}.weight"])


def test_one_layer_can_fill_two_that_are_tied():
    source, template = made({"embed.weight": (5, 3)}), made({"wte.weight": (5, 3), "head.weight": (5, 3)})
    with pytest.raises(Unsettled):
        run(source, template)
    result, _ = run(source, template, "embed -> wte\nembed -> head")
    assert all(np.array_equal(values, source["embed.weight"]) for values in result.values())


def test_a_fused_projection_is_taken_apart_by_name_both_ways():
    fused, apart = dense("qkv", shape=(9, 3)), dense("q", "k", "v")
    result, _ = run(fused, apart, "qkv.query -> q\nqkv.key -> k\nqkv.value -> v")
    assert np.array_equal(result["k.weight"], fused["qkv.weight"][3:6])
    back, _ = run(
        result, {name: 0 * values for name, values in fused.items()}, "q->qkv.query\nk->qkv.key\nv->qkv.value"
    )
    np.testing.assert_equal(back, fused)


def test_attention_over_other_widths_has_three_matrices_and_one_bias():
    shapes = {"q_proj_weight": (4, 4), "k_proj_weight": (4, 2), "v_proj_weight": (4, 3), "in_proj_bias": (12,)}
    source = made({f"attn.{name}": shape for name, shape in shapes.items()})
    result, _ = run(source, dense("q", shape=(4, 4)) | dense("k", shape=(4, 2)) | dense("v", shape=(4, 3)))
    assert np.array_equal(result["k.weight"], source["attn.k_proj_weight"])
    assert np.array_equal(result["v.bias"], source["attn.in_proj_bias"][8:])


def test_single_tensors_can_be_copied_or_transposed():
    source = made({"c.weight": (2, 3), "c.bias": (3,), "pos": (1, 4, 2)})
    template = dense("fc", shape=(3, 2)) | made({"table.weight": (4, 2)})
    for rules in "c -> fc as=transpose", "c.weight -> fc.weight as=transpose\nc.bias -> fc.bias":
        result, _ = run(source, template, f"{rules}\npos -> table as=copy")
        expected = {"fc.weight": source["c.weight"].T, "fc.bias": source["c.bias"], "table.weight": source["pos"][0]}
        np.testing.assert_equal(result, expected)


def test_names_of_an_exported_mxnet_model_are_understood():
    norm = {"arg:bn0_gamma": "n.weight", "arg:bn0_beta": "n.bias", "aux:bn0_moving_mean": "n.running_mean"}
    norm["aux:bn0_moving_var"] = "n.running_var"
    cell = {
        f"arg:gru0_{way}0_{side}2h_weight": f"g.weight_{side}h_l0{end}"
        for side in "ih"
        for way, end in (("l", ""), ("r", "_reverse"))
    }
    source = made(dict.fromkeys(norm, (2,)) | dict.fromkeys(cell, (6, 2)))
    expected = {new: source[old] for old, new in (norm | cell).items()}
    np.testing.assert_equal(run(source, {name: 0 * values for name, values in expected.items()})[0], expected)


def test_values_take_the_templates_dtype_unless_they_do_not_fit_it():
    source, half = made({"a.weight": (2, 3)}), made({"b.weight": (2, 3)}, "f2")
    result, printed = run(source, half)
    assert np.array_equal(result["b.weight"], source["a.weight"].astype("f2"))
    assert "float32 to float16" in printed
    with pytest.raises(FormatError, match="too large"):
        run({"a.weight": source["a.weight"] * 1e6}, half)
    with pytest.raises(FormatError, match="only floats are converted"):
        run(source, made({"b.weight": (2, 3)}, "i1"))


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ("\n# note\nhedd -> out", "line 3 of the mapping: the source has no layer hedd; is it head?"),
        ("head -> out\nkeep out", "line 2 of the mapping: out is already on line 1"),
        ("head -> out\ndrop head", "line 2 of the mapping: head is both dropped and used: see line 1"),
        ("drop head\nhead -> out", "line 2 of the mapping: head is both dropped and used: see line 1"),
        ("head -> wide", "line 1 of the mapping: dense 3x3 does not fit dense 4x3"),
        ("head -> wide as=copy", "line 1 of the mapping: with as=copy"),
        ("head -> out as=lstm", "line 1 of the mapping: as=lstm does not fit"),
        ("head -> out flatten=3", "line 1 of the mapping: flatten= and unflatten= apply only between Keras"),
        ("head out", "line 1 of the mapping: expected SOURCE -> TEMPLATE"),
        ("head -> out colour=red", "line 1 of the mapping: unexpected 'colour=red'"),
        ("head -> out flatten=0", "line 1 of the mapping: flatten= takes a number"),
        ('drop "', "line 1 of the mapping: a quoted name is not closed"),
    ],
)
def test_a_wrong_rule_is_named_by_its_line(mapping, message):
    with pytest.raises(UsageError) as caught:
        run(dense("head"), dense("out") | dense("wide", shape=(4, 3)), mapping)
    assert str(caught.value).startswith(message)


def test_rules_may_be_typed_loosely():
    rules = parse("# mine\r\n\r\n\ta->b   Flatten = 4 # why\r\nDROP c\r\n")
    assert rules == [Rule("a", "b", {"flatten": "4"}, 3), Rule("c", None, line=4)]


@settings(derandomize=True, max_examples=200)
@given(*[st.text() | st.text('a-># "\\\n\x1b=')] * 2)
def test_any_name_is_printed_safely_and_read_back(source, target):
    rule = Rule(source, target, line=1)
    assert str(rule).isprintable()
    assert parse(str(rule)) == [rule]
