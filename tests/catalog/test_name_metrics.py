import numpy as np
import pytest

from ckptfs.catalog import name_metrics
from tests.catalog.memory_runs import Runs, saved


@pytest.mark.parametrize(
    ("name", "metrics"),
    [
        ("m.03-21.53.keras", {"metric": 21.53}),
        ("weights.12--0.50.weights.h5", {"metric": -0.5}),
        ("weights-improvement-07-0.31-0.92.hdf5", {"metric": 0.31, "metric2": 0.92}),
        ("ep003-loss1.250-val_loss2.500.h5", {"loss": 1.25, "val_loss": 2.5}),
        ("run_1_epoch_03_val_loss_0.32.pt", {"val_loss": 0.32}),
        ("epoch=3-val_loss=0.32.ckpt", {"val_loss": 0.32}),
        ("epoch=3-step=80-val_loss=-0.32-top1=7.5e-01-v1.ckpt", {"val_loss": -0.32, "top1": 0.75}),
        ("megatron_gpt--val_loss=1.25-step=100-last", {"val_loss": 1.25}),
        ("epoch=3-val_loss=0.32", {"val_loss": 0.32}),
        ("epoch=3-val_loss=inf.ckpt", {"val_loss": float("inf")}),
        ("epoch=3-step=80.ckpt", {}),
        ("llama-3.1.safetensors", {}),
        ("qwen2-0.5b-step-100.pt", {}),
        ("step-100-v1.5.pt", {}),
        ("step-100-inference.pt", {}),
        ("checkpoint_2025-03-04_10-11-20.123456", {}),
        ("model-00001-of-00002.safetensors", {}),
    ],
)
def test_the_metrics_in_a_name(name, metrics):
    assert name_metrics.of_name(name) == metrics


def test_a_step_has_the_metrics_of_its_own_name_and_what_a_file_records_wins():
    runs, data = Runs(), saved(".pt", w=np.ones(2))
    runs.put("m/epoch=1-val_loss=0.32.ckpt", data)
    runs.put("m/epoch=2-val_loss=0.25.ckpt", data)
    assert [step.numbers for step in runs.models.steps(runs.tree, "m")] == [{"val_loss": 0.32}, {"val_loss": 0.25}]
    recorded = {"acc": 0.912, "metrics": {"val_loss": 0.3249}}
    assert name_metrics.added_to(recorded, ["val_loss=0.32-acc=0.91-f1=0.5.ckpt"]) == {
        "acc": 0.912,
        "metrics": {"val_loss": 0.3249, "f1": 0.5},
    }
