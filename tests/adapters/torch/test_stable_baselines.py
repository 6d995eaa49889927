import io
import zipfile

import pytest

from tests.adapters.fuzzing import assert_survives_damage
from tests.adapters.gathering import assert_same_arrays, gathered, values_of


def trained(algorithm, **options):
    import stable_baselines3

    agent = getattr(stable_baselines3, algorithm)(
        "MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4]}, **options
    )
    agent.learn(8).save(buffer := io.BytesIO())
    return agent, buffer.getvalue()


@pytest.fixture(scope="module")
def ppo():
    return trained("PPO", n_steps=8, batch_size=8, n_epochs=1)


def deflated(data):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w", 8) as new:
        for name in sorted(old.namelist()):
            new.writestr(name, old.read(name))
    return buffer.getvalue()


@pytest.mark.parametrize("pack", [bytes, deflated])
def test_a_zip_has_the_policy_its_optimizer_and_the_step(ppo, pack):
    agent, files = ppo[0], {"rl_model_8_steps.zip": pack(ppo[1])}
    (found,) = gathered(files)
    assert (found.metadata["step"], found.problem) == (8, "")
    weights = {name: value.numpy() for name, value in agent.policy.state_dict().items()}
    assert_same_arrays(values_of(found, files, "model"), weights)
    state = agent.policy.optimizer.state_dict()["state"]
    moments = {f"state.{index}.{key}": value.numpy() for index, each in state.items() for key, value in each.items()}
    assert_same_arrays(values_of(found, files, "optimizer"), moments)


def test_each_of_several_optimizers_is_a_group():
    (found,) = gathered({"sac.zip": trained("SAC", buffer_size=8, learning_starts=4, batch_size=2)[1]})
    optimizers = {"actor.optimizer", "critic.optimizer", "ent_coef_optimizer"}
    assert {tensor.group for tensor in found.tensors} == {"model", "pytorch_variables", *optimizers}


def test_a_zip_that_is_cut_short_is_incomplete_and_another_zip_is_no_checkpoint(ppo):
    assert [each.incomplete for each in gathered({"a.zip": ppo[1][:-40]})] == ["a.zip is cut short"]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data", "{}")
    assert gathered({"a.zip": buffer.getvalue()}) == []
    assert_survives_damage(ppo[1], seed=1, rounds=50)
