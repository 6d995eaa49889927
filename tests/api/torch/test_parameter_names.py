"""Which saved value goes where, when the live objects are not quite those that were saved."""

import copy

import numpy as np
import pytest

from ckptfs.errors import NotFound, UsageError
from tests.api.inspecting import assert_same


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def save(torch, run, natively):
    def save(how, **objects):
        from safetensors.torch import save_file

        states = {name: it.state_dict() for name, it in objects.items()}
        if how == "api":
            run.save(1, **objects)
        elif how == "safetensors":
            natively(lambda at: save_file(states["model"], at / "step-1.safetensors"))
        else:
            state = {"pt": states, "flat": states["model"], "wrapped": {"state": states}}[how]
            natively(lambda at: torch.save(state, at / "step-1.pt"))

    return save


def layers(torch, order):
    return torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in order})


def stepped(optimizer):
    def closure():
        optimizer.zero_grad()
        loss = sum((it - 1).pow(4).sum() for group in optimizer.param_groups for it in group["params"])
        loss.backward()
        return loss

    optimizer.step(closure)
    return optimizer


def by_name(model, optimizer):
    return {name: optimizer.state[parameter] for name, parameter in sorted(model.named_parameters())}


def assert_refused(run, error, message, model, **others):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        run.load(model=model, **others)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("groups", [["b", "ac"], ["ab", "c"]])
def test_parameters_in_other_groups_are_refused(torch, run, groups):
    def make(groups):
        model = layers(torch, "abc")
        params = [{"params": [it for name in group for it in model[name].parameters()]} for group in groups]
        return {"model": model, "optimizer": torch.optim.Adam(params)}

    run.save(1, **make(["ac", "b"]))
    assert_refused(run, UsageError, "'b.weight' in parameter group 0 here, and in group 1", **make(groups))
    run.load(**make(["ca", "b"]))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda model, optimizer: {"state": {"m": model, "o": optimizer}},
        lambda model, optimizer: {"state": [optimizer, {"m": (model,)}]},
        lambda model, optimizer: {**model, "optimizer": optimizer},
        lambda model, optimizer: {"a": model.a, "w": model.b.weight, "b": [model.b.bias], "optimizer": optimizer},
    ],
)
def test_state_goes_by_name_wherever_the_parameters_are(torch, run, arrange):
    first, second = layers(torch, "ab"), layers(torch, "ba")
    saved, fresh = stepped(torch.optim.Adam(first.parameters())), torch.optim.Adam(second.parameters())
    run.save(1, **arrange(first, saved))
    run.load(**arrange(second, fresh))
    assert_same(by_name(second, fresh), by_name(first, saved))


@pytest.mark.parametrize(("how", "is_named"), [("pt", True), ("pt", False), ("api", True)])
def test_state_goes_by_param_names(torch, run, save, how, is_named):
    first, second = layers(torch, "ab"), layers(torch, "ba")
    saved = stepped(torch.optim.Adam(torch.nn.DataParallel(first).named_parameters()))
    fresh = torch.optim.Adam(second.named_parameters() if is_named else second.parameters())
    save(how, model=first, optimizer=saved)
    run.load(optimizer=fresh, **({} if is_named else {"model": second}))
    assert_same(by_name(second, fresh), by_name(first, saved))


def test_state_goes_by_position_where_names_tell_nothing(torch, run):
    def make():
        return torch.optim.Adam([named for layer in layers(torch, "ab").values() for named in layer.named_parameters()])

    run.save(1, optimizer=(saved := stepped(make())))
    run.load(optimizer=(fresh := make()))
    assert_same(fresh.state_dict()["state"], saved.state_dict()["state"])


def test_a_flat_history_needs_the_same_order(torch, run):
    def make(order):
        return {"model": (model := layers(torch, order)), "optimizer": torch.optim.LBFGS(model.parameters())}

    saved, fresh = make("ab"), make("ab")
    stepped(saved["optimizer"])
    run.save(1, **saved)
    assert_refused(run, UsageError, "one history for all parameters", **make("ba"))
    run.load(**fresh)
    assert_same(by_name(**fresh), by_name(**saved))


@pytest.mark.parametrize(
    ("how", "kind"),
    [(how, kind) for how in ("api", "pt", "flat", "wrapped") for kind in ("tensor", "array", "dict", "number")]
    + [("safetensors", "tensor")],
)
def test_extra_state_comes_back_as_it_was(torch, run, save, how, kind):
    class Keeping(torch.nn.Linear):
        kept = None

        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.kept = state

    first, other, second = (torch.nn.Sequential(Keeping(2, 2)) for _ in range(3))
    values = {"tensor": torch.ones(2), "array": np.ones(2), "dict": {"n": 3, "t": torch.ones(1)}, "number": 3}
    first[0].kept = values[kind]
    save(how, model=first, ema=other)
    run.load(model=second)
    assert type(second[0].kept) is type(values[kind])
    assert_same(second.state_dict(), first.state_dict())


@pytest.mark.parametrize("how", ["api", "pt", "safetensors"])
def test_a_lazy_model_resumes(torch, run, save, how):
    nn = torch.nn
    first, second = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), nn.Sequential(nn.LazyLinear(3))
    second.append(nn.LazyBatchNorm1d())
    saved, fresh = stepped(torch.optim.Adam(first.parameters())), torch.optim.Adam(second.parameters())
    save(how, model=first, optimizer=saved)
    run.load(model=second, **({} if how == "safetensors" else {"optimizer": fresh}))
    assert_same(second.state_dict(), first.state_dict())
    if how != "safetensors":
        assert_same(by_name(second, stepped(fresh)), by_name(first, stepped(saved)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["api", "pt"])
def test_a_fresh_quantization_aware_model_resumes(torch, run, save, how):
    from torch.ao import quantization

    def make(width=3):
        model = torch.nn.Sequential(quantization.QuantStub(), torch.nn.Linear(2, width))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    first, second = make(), make()
    first(torch.randn(4, 2))
    save(how, model=first)
    run.load(model=second)
    assert_same(second.state_dict(), first.state_dict())
    assert_refused(run, UsageError, r"'model\.1\.weight' has the shape", make(4))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_loads_into_the_new(torch, run, save):
    nn = torch.nn
    first = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 3)), nn.Linear(3, 1))
    second = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)), nn.Linear(3, 1))
    save("pt", model=first)
    run.load(model=second)
    assert second(torch.ones(2)).equal(first(torch.ones(2)))


def test_a_hook_decides_what_fits_below_it(torch, run):
    def rename(module, state, prefix, *_):
        for name in ("weight", "bias"):
            state[f"c.{name}"], state[f"b.{name}"] = state[f"b.{name}"], state.pop(f"a.{name}").mul_(2)

    def hooked(**more):
        model = layers(torch, "bc")
        model.update(more)
        model.register_load_state_dict_pre_hook(rename)
        return model

    first, second = layers(torch, "abz"), hooked()
    run.save(1, model=first)
    run.load(model=second)
    assert second.b.weight.equal(2 * first.a.weight) and second.c.weight.equal(first.b.weight)
    assert_refused(run, NotFound, r"lacks 'model\.d\.weight', 'model\.d\.bias'$", hooked(d=torch.nn.Linear(2, 2)))
    assert_refused(run, UsageError, r"size mismatch for z\.weight", hooked(z=torch.nn.Linear(2, 3)))


def test_batch_norm_adapts_nothing(torch, run):
    def make(*arguments, **options):
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(*arguments, **options))

    run.save(1, model=make(2, track_running_stats=False))
    assert_refused(run, NotFound, r"model\.1\.running_mean.*num_batches_tracked", make(2))
    assert_refused(run, UsageError, r"1\.weight", make(3, track_running_stats=False))


def test_an_expanded_buffer_is_refused(torch, run):
    first, second = layers(torch, "a"), layers(torch, "a")
    for model in (first, second):
        model.a.register_buffer("wide", torch.rand(1, 2).expand(3, 2))
    run.save(1, model=first)
    assert_refused(run, UsageError, r"'model\.a\.wide': it is expanded", second)
