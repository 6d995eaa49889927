import pytest

from ckptfs.catalog import file_names


@pytest.mark.parametrize(
    ("name", "number"),
    {
        "100.pt": 100,
        "0.pt": 0,
        "20000000.pt": 20_000_000,
        "step100.pt": 100,
        "gpt2.step100": 100,
        "model_step_7.pth.tar": 7,
        "global_step500.pt": 500,
        "checkpoint3.pt": 3,
        "checkpoint_3_1200.pt": 1200,
        "model.ckpt-1000.index": 1000,
        "model-1000.index": 1000,
        "cp-0004.weights.h5": 4,
        "modelEpoch3.pt": 3,
        "epoch3step20.pt": 20,
        "step=5-epoch=90.ckpt": 5,
        "epoch=02-val_loss=0.32.ckpt": 2,
        "seed42_fold3_iter9.pt": 9,
        "ep3-ba1200-rank0.pt": 1200,
        "weights-improvement-03-0.78.hdf5": 3,
        "model_0004999.pth": 4999,
    }.items(),
)
def test_a_name_gives_its_step(name, number):
    assert file_names.numbered(name).number == number


@pytest.mark.parametrize(
    "name",
    [
        *("20240115.pt", "1700000123.pt", "ckpt-2024-01-15.pt", "checkpoint_20240115_1200.pt", "model_2024.pt"),
        *("seed42.pt", "fold_3.pt", "fold-0003.params", "model-v2.pt", "rank0.pt", "checkpoint-00001-of-00004.pt"),
        *("ckpt-0.4521.pt", "ckpt_1e-4.pt", "checkpoint_10k.pt", "ckpt-3fa9c2.pt", "timestep50.pt", "resnet50.pt"),
        *("epochs_10.pt", "²³.pt", "last-v1.ckpt", "resnet-0.75.h5"),
    ],
)
def test_dates_seeds_folds_versions_shards_ranks_and_metrics_are_not_steps(name):
    assert file_names.numbered(name) is None


TEMPORARY = [
    *(".tmpAb3xYz", "tmp-checkpoint-500", "100.orbax-checkpoint-tmp-17", "ckpt-3_temp", "variables_temp"),
    *("part-00000-of-00001.index", "ckpt-1.index.tempstate123", "checkpoint.tmp8f3a2b", "tmp.pth.tar", ".metadata.tmp"),
    *("last.pt.tmp", "last.pt.tmp.4711", "last.tmp.pt", "tmpk3_x9a0b.pt", ".last.pt.Gx81Qa", "last.pt.partial"),
]
LASTING = ["tmp", "tmp_trainer", "high_temp", "template.pt", "temp0.7.pt", ".metadata", "a.tmpl", "part1.pt"]
LASTING += ["gpt2_temp", "gpt2_tmp", "tmp_run_001"]


def test_temporary_names_are_told_from_users_names():
    assert [name for name in TEMPORARY + LASTING if file_names.is_temporary(name)] == TEMPORARY
