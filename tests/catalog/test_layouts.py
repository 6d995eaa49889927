"""What trainers leave in a model's directory: its steps, its latest, and what `prune --keep-last 2` keeps.

Files are in the order of saving. After a name, `+` gives the file an optimizer, `!` cuts it short, `@3` records
epoch 3, `#30` records step 30, and `>target` makes it a link.
"""

import functools
import random
import re

import pytest

from ckptfs.operations import pruning
from ckptfs.operations.retention import Policy
from tests.catalog.memory_runs import Runs, saved, torch_saved

TEXT = (".json", ".yaml", ".txt", ".log", ".png", ".py", "last_checkpoint", ".md")
ALL = None
MARKED_NAME = re.compile(r"(.+?)((?:[+!]|[@#]\d+)*)(?:>(.*))?")


def each(template, *values):
    """The template's files, once for each value."""
    return " ".join(template.format(*value) if isinstance(value, tuple) else template.format(value) for value in values)


NEMO = "gpt--val_loss={1}-step={0}-consumed_samples={0}0.0"
VERL = "global_step_{0}/actor/model_world_size_1_rank_0.pt global_step_{0}/actor/optim_world_size_1_rank_0.pt"
BRAIN = "CKPT+2025-03-0{}+10-11-20+00"
RAY = "checkpoint_2025-03-04_{}.123456"

# name: files, steps, the path that latest gives, the steps that stay
LAYOUTS = {
    "counter": (each("step-{}.pt", 9, 10, 100), "9 10 100", "step-100.pt", "10 100"),
    "bare numbers": (each("{:07}.pt", 50000, 100000, 150000), "50000 100000 150000", "0150000.pt", "100000 150000"),
    "steps within epochs": (
        each("epoch_{}_step_{}.pt", (0, 600), (0, 900), (1, 100), (1, 400)),
        "600 900 100 400",
        "epoch_1_step_400.pt",
        "100 400",
    ),
    "the same step in each epoch": (
        each("epoch_{}_step_{}.pt", (0, 100), (0, 200), (1, 100)),
        "epoch_0_step_100 200 100",
        "epoch_1_step_100.pt",
        "200 100",
    ),
    "batches within epochs": (
        each("epoch_{}_batch_{}.pt", (1, 500), (1, 1000), (2, 500)),
        "1 epoch_1_batch_500 2",
        "epoch_2_batch_500.pt",
        "1 2",
    ),
    "steps, then epochs": (
        "step-100.pt step-200.pt epoch-3.pt epoch-4.pt epoch-5.pt",
        "3 4 5 100 200",
        "epoch-5.pt",
        "4 5 100 200",
    ),
    "an epoch and a step with one number": ("step-5.pt epoch-5.pt", "5 epoch-5", "epoch-5.pt", ALL),
    "two runs": (
        each("cats-step{}.pt", 100, 200, 300) + " " + each("dogs-step{}.pt", 1000, 2000, 3000),
        "100 200 300 1000 2000 3000",
        "dogs-step3000.pt",
        "200 300 2000 3000",
    ),
    "the shorter run is the later": ("a-step900.pt b-step10.pt", "10 900", "b-step10.pt", ALL),
    "records outrank the later write": ("a-step900.pt#900 b-step10.pt#10", "10 900", "a-step900.pt", ALL),
    "a sweep of rates": (
        each("lr{}_step{}.pt", (0.1, 1), (0.1, 2), (0.01, 30), (0.01, 40), (0.01, 50)),
        "1 2 30 40 50",
        "lr0.01_step50.pt",
        "1 2 40 50",
    ),
    "seeds": (each("step{}_seed{}.pt", (5, 1), (6, 1), (7, 2), (8, 2)), "5 6 7 8", "step8_seed2.pt", ALL),
    "runs named by their start": (
        each("{}_step{}.pt", ("20250304_1011", 7), ("20250305_0900", 1), ("20250305_0900", 2), ("20250305_0900", 3)),
        "1 2 3 7",
        "20250305_0900_step3.pt",
        "2 3 7",
    ),
    "a time in each name": (
        each("step{0}_20250304-10{0}.pt", 10, 20, 30),
        "10 20 30",
        "step30_20250304-1030.pt",
        "20 30",
    ),
    "names that go round": ("ckpt_1.pt#100 ckpt_2.pt#200 ckpt_0.pt#300", "0 1 2", "ckpt_0.pt", ALL),
    "a lower step written later": ("step-1.pt step-8.pt step-9.pt step-2.pt", "1 2 8 9", "step-9.pt", "2 8 9"),
    "cut short": ("step-1.pt step-2.pt step-3.pt step-4.pt!", "1 2 3 4", "step-3.pt", "2 3 4"),
    "no optimizer yet": (
        each("checkpoint-{0}/model.pt checkpoint-{0}/optimizer.bin", 50, 100, 200) + " checkpoint-300/model.pt",
        "50 100 200 300",
        "checkpoint-200",
        "100 200 300",
    ),
    "no optimizer any more": (
        "step-1/model.pt step-1/optimizer.bin step-2/model.pt step-3/model.pt",
        "1 2 3",
        "step-3/model.pt",
        "2 3",
    ),
    "two crashes in a row": (
        "1/model.pt 1/optimizer.pt 1/scheduler.pt 2/model.pt 3/model.pt 3/optimizer.pt",
        "1 2 3",
        "1",
        ALL,
    ),
    "a rank is missing": ("step-1/rank0.pt step-1/rank1.pt step-2/rank0.pt", "1 2", "step-1", ALL),
    "results come later": (
        "step-1/model.pt step-1/eval_results.json step-1/samples.png step-2/model.pt",
        "1 2",
        "step-2/model.pt",
        ALL,
    ),
    "loose optimizers": (
        each("model_step{0}.pt optimizer_step{0}.pt", 1, 2) + " model_step3.pt",
        "1 2 3",
        "model_step2.pt",
        ALL,
    ),
    "the optimizer comes first": ("optim_step1.pt net_step1.pt optim_step2.pt", "1 2", "net_step1.pt", ALL),
    "best beside a step": ("step-1.pt best-step-1.pt step-2.pt", "1 2", "step-2.pt", ALL),
    "best is written last": ("step-1.pt step-2.pt best-step-1.pt", "1 2", "step-2.pt", ALL),
    "best is the furthest": ("step-1.pt step-2.pt best-step-3.pt", "1 2 3", "best-step-3.pt", ALL),
    "last": ("epoch-1.pt epoch-2.pt last.pt", "1 2 last", "last.pt", ALL),
    "last and best": ("last.pt best.pt", "best last", "last.pt", ALL),
    "weights after a state": ("step-5.pt+ final.pt", "5 final", "step-5.pt", ALL),
    "equal progress": ("state.pt+#5 weights.pt#5", "state weights", "state.pt", ALL),
    "other networks": ("step-5.pt vae.pt features.npy", "5 features vae", "step-5.pt", ALL),
    "a pretrained model": ("resnet_50.pt bert_768.pt tuned.pt", "768 resnet_50 tuned", "tuned.pt", ALL),
    "numbers with no word": (
        each("model_{}.pt", 800, 900, 1100, 1000),
        "800 900 1000 1100",
        "model_1100.pt",
        ALL,
    ),
    "numbers that the files record": (
        each("model_{0}.pt#{0}", 800, 900, 1000),
        "800 900 1000",
        "model_1000.pt",
        "900 1000",
    ),
    "epochs that count from 0": (each("net_{}.pt@{}", (1, 0), (2, 1), (3, 2)), "1 2 3", "net_3.pt", "2 3"),
    "an ensemble": (each("model_{}.pt@{}", (1, 9), (2, 2), (3, 9), (4, 4), (5, 5)), "1 2 3 4 5", "model_5.pt", ALL),
    "thousands": ("model_500.pt model_10k.pt model_9k.pt", "500 9000 10000", "model_10k.pt", ALL),
    "thousands with a word": ("step_500.pt step_1k.pt step_1.5k.pt", "500 1000 1500", "step_1.5k.pt", "1000 1500"),
    "experts, folds and seeds": ("expert_3.pt fold_3.pt seed_3.pt", "expert_3 fold_3 seed_3", "seed_3.pt", ALL),
    "dates": ("model_20250305.pt model_20250304.pt", "model_20250304 model_20250305", "model_20250305.pt", ALL),
    "an export of an old step": ("step-1.pt step-2.pt step-3.pt step-1.safetensors", "1 2 3", "step-3.pt", ALL),
    "an export of the step before": ("step-1.pt step-2.pt step-1_fp16.pt", "1 2", "step-2.pt", ALL),
    "a file added to the step before": ("1/model.pt 2/model.pt 1/merged.pt", "1 2", "2/model.pt", ALL),
    "a change of format": ("1/model.pt 2/model.pt 3/model.safetensors", "1 2 3", "3/model.safetensors", "2 3"),
    "predictions": ("step-100.pt step-200.pt preds_epoch1.npz", "1 100 200", "step-200.pt", ALL),
    "stages": (
        each("stage{}_epoch{}.pt", (1, 1), (1, 2), (1, 3), (2, 1), (2, 2)),
        "stage1_epoch1 stage1_epoch2 3 1 2",
        "stage2_epoch2.pt",
        "stage1_epoch2 3 1 2",
    ),
    "two runs with the same numbers": (
        each("{}-step{}.pt", ("dogs", 1), ("dogs", 2), ("cats", 1), ("cats", 2), ("cats", 3)),
        "1 2 3",
        "cats-step3.pt",
        ALL,
    ),
    "the later run is the shorter": ("cats-step1.pt cats-step2.pt dogs-step1.pt", "1 2", "dogs-step1.pt", ALL),
    "a metric first": (each("f1_0.9{0}_epoch_{0}.pt", 1, 2, 3), "1 2 3", "f1_0.93_epoch_3.pt", "2 3"),
    "a sweep of batch sizes": (each("epoch50_batch{}.pt", 16, 32, 64), "epoch50_batch16 epoch50_batch32 50", ..., ALL),
    "kinds of model": (each("xl_{}step.pt", 2, 4, 8), "xl_2step xl_4step xl_8step", ..., ALL),
    "millions": ("step_900k.pt step_2M.pt step_1M.pt", "900000 1000000 2000000", "step_2M.pt", "1000000 2000000"),
    "a save at preemption": ("step-1.pt+ step-2.pt+ rescue.pt+", "1 2 rescue", "rescue.pt", ALL),
    "Ray": (each("checkpoint_{:06}/model.pt", 0, 1, 2), "0 1 2", "checkpoint_000002/model.pt", "1 2"),
    "Ray Train 2": (
        each(RAY + "/model.pt", "10-11-20", "11-00-00", "10-30-00"),
        each(RAY, "10-11-20", "10-30-00", "11-00-00"),
        RAY.format("11-00-00") + "/model.pt",
        ALL,
    ),
    "ultralytics": (
        "epoch0.pt+@0 epoch10.pt+@10 epoch20.pt+@20 last.pt+@23 best.pt+@23",
        "0 10 20 best last",
        "last.pt",
        "10 20 best last",
    ),
    "timm": (
        each("checkpoint-{0}.pth.tar+@{0}", 3, 5, 6) + " last.pth.tar+@7 model_best.pth.tar+@5",
        "3 5 6 last model_best",
        "last.pth.tar",
        "5 6 last model_best",
    ),
    "timm's recovery": (
        "checkpoint-2.pth.tar+@2 recovery-3-900.pth.tar+@3 recovery-3-1000.pth.tar+@3",
        "2 900 1000",
        "recovery-3-1000.pth.tar",
        ALL,
    ),
    "mmengine": (
        "epoch_1.pth+ epoch_2.pth+ best_accuracy_top1_epoch_1.pth epoch_3.pth+ epoch_4.pth+ last_checkpoint",
        "1 2 3 4",
        "epoch_4.pth",
        "1 3 4",
    ),
    "mmengine by iteration": (
        each("iter_{}.pth", 8000, 16000, 24000),
        "8000 16000 24000",
        "iter_24000.pth",
        "16000 24000",
    ),
    "fairseq": (
        "checkpoint_1_100.pt checkpoint1.pt checkpoint_2_200.pt checkpoint_2_300.pt checkpoint2.pt "
        "checkpoint_best.pt checkpoint_last.pt",
        "1 2 100 200 300 checkpoint_best checkpoint_last",
        "checkpoint_last.pt",
        "1 2 200 300 checkpoint_best checkpoint_last",
    ),
    "NeMo": (
        each(NEMO + ".ckpt", (100, "2.50"), (200, "nan"), (300, "2.10")) + " " + each(NEMO + "-last.ckpt", (400, 2.2)),
        "100 200 300 400",
        NEMO.format(400, 2.2) + "-last.ckpt",
        "200 300 400",
    ),
    "Lightning": (
        each("epoch={}-step={}.ckpt", (0, 50), (1, 100), (2, 150)) + " last.ckpt>epoch=2-step=150.ckpt",
        "50 100 150",
        "epoch=2-step=150.ckpt",
        "100 150",
    ),
    "Lightning, run twice": (
        "epoch=0-step=50.ckpt epoch=0-step=50-v1.ckpt",
        "50 epoch=0-step=50-v1",
        "epoch=0-step=50-v1.ckpt",
        ALL,
    ),
    "Lightning with metrics": (
        each("epoch={}-reward={}.ckpt", (1, -12.5), (2, 0.25), (3, 7.75)),
        "1 2 3",
        "epoch=3-reward=7.75.ckpt",
        "2 3",
    ),
    "ESPnet": (
        each("{}epoch.pth", 8, 9, 10) + " checkpoint.pth+ latest.pth>10epoch.pth valid.acc.best.pth>8epoch.pth",
        "8 9 10 checkpoint",
        "checkpoint.pth",
        ALL,
    ),
    "SpeechBrain": (
        each(f"{BRAIN}/model.ckpt {BRAIN}/optimizer.ckpt {BRAIN}/CKPT.yaml".replace("{}", "{0}"), 4, 5)
        + f" {BRAIN.format(6)}/model.ckpt",
        each(BRAIN, 4, 5, 6),
        BRAIN.format(5),
        ALL,
    ),
    "stable-baselines3": (
        each("rl_model_{}_steps.zip", 900, 1000, 1100),
        "900 1000 1100",
        "rl_model_1100_steps.zip",
        "1000 1100",
    ),
    "kohya by epoch": (each("name-{:06}.safetensors", 2, 4, 6), "2 4 6", "name-000006.safetensors", ALL),
    "kohya, finished": (
        "name-000001.safetensors name-000002.safetensors name.safetensors",
        "1 2 name",
        "name.safetensors",
        ALL,
    ),
    "kohya by step": (
        each("name-step{:08}.safetensors", 500, 1000, 1500),
        "500 1000 1500",
        "name-step00001500.safetensors",
        "1000 1500",
    ),
    "verl": (each(VERL, 5, 10, 15), "5 10 15", "global_step_15", "10 15"),
    "torchtitan's exports": (each("step-{}/model_state_dict.pt", 1, 500, 1000), "1 500 1000", ..., "500 1000"),
    "VITS": (each("G_{0}.pth D_{0}.pth", 1000, 2000) + " G_3000.pth", "1000 2000 3000", "G_2000.pth", ALL),
    "VITS, recorded": (each("G_{0}.pth#{0} D_{0}.pth#{0}", 10, 20, 30), "10 20 30", "G_30.pth", "20 30"),
    "CycleGAN": (
        each("{0}_net_G.pth {0}_net_D.pth", 5, 10, "latest"),
        "5 10 latest_net_D latest_net_G",
        "latest_net_G.pth",
        ALL,
    ),
    "DCGAN": (each("netG_epoch_{0}.pth netD_epoch_{0}.pth", 0, 1, 2), "0 1 2", "netG_epoch_2.pth", "1 2"),
    "BasicSR": (each("net_g_{0}.pth net_d_{0}.pth", 5000, 10000), "5000 10000", "net_g_10000.pth", ALL),
    "StyleGAN": (each("network-snapshot-{:06}.pkl", 0, 200), "0 200", "network-snapshot-000200.pkl", ALL),
    "guided-diffusion": (
        each("model{0:06}.pt ema_0.9999_{0:06}.pt opt{0:06}.pt", 0, 10000) + " model020000.pt",
        "0 10000 20000",
        "model010000.pt",
        ALL,
    ),
    "RVC": (each("voice_e{0}_s{0}00.pth", 10, 20, 30), "1000 2000 3000", "voice_e30_s3000.pth", "2000 3000"),
    "Composer": (
        each("ep{}-ba{}-rank0.pt", (0, 900), (1, 1800), (2, 2700)) + " latest-rank0.pt>ep2-ba2700-rank0.pt",
        "900 1800 2700",
        "ep2-ba2700-rank0.pt",
        "1800 2700",
    ),
    "Detectron2": (
        each("model_{0:07}.pth+#{0}", 4999, 9999, 14999) + " model_final.pth+#17999",
        "4999 9999 14999 model_final",
        "model_final.pth",
        "9999 14999 model_final",
    ),
    "Keras": (each("m.{:02}-{}.keras", (1, 30.1), (2, 25.5), (3, 21.53)), "1 2 3", "m.03-21.53.keras", "2 3"),
    "Sample Factory": (
        each("checkpoint_{0:09}_{0}4096.pth", 100, 200, 300),
        "100 200 300",
        "checkpoint_000000300_3004096.pth",
        "200 300",
    ),
    "a Trainer's last weights": (
        "checkpoint-5/model.pt checkpoint-5/optimizer.pt config.json pytorch_model.bin",
        "5 pytorch_model",
        "checkpoint-5",
        ALL,
    ),
}


@functools.cache
def contents(marks):
    import torch

    state = {"model": {"w": torch.ones(1)}} | ({"optimizer": {"m": torch.ones(1)}} if "+" in marks else {})
    state |= {{"@": "epoch", "#": "step"}[sign]: int(value) for sign, value in re.findall(r"([@#])(\d+)", marks)}
    data = torch_saved(state) if marks else saved()
    return data[:-30] if "!" in marks else data


def put(runs, files):
    for file in files.split():
        name, marks, target = MARKED_NAME.fullmatch(file).groups()
        runs.put(f"m/{name}", target or (b"{}" if name.endswith(TEXT) else contents(marks)))


def kept(runs, **rules):
    return [each.name for each in pruning.plan(runs.tree, runs.models, "m", Policy(**rules)) if each.reason]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_has_its_steps_its_latest_and_what_prune_keeps(name):
    files, steps, latest, staying = LAYOUTS[name]
    runs = Runs()
    for file in files.split():  # scans that build on one another
        put(runs, file)
        runs.steps()
    assert sorted(step.name for step in runs.models.steps(runs.tree, "m")) == sorted(steps.split())
    assert runs.latest("m") == "m/" + (files.split()[-1] if latest is ... else latest)
    assert sorted(kept(runs, keep_last=2)) == sorted((staying or steps).split())


TEMPLATES = [
    *("step-{0}.pt", "epoch-{0}.pt", "epoch_{1}_step_{0}.pt", "cats-step{0}.pt", "best-step{0}-loss=0.{1}.pt"),
    *("checkpoint-{0}/model.pt", "checkpoint-{0}/optimizer.pt", "model_{0}.pt", "G_{0}.pth", "D_{0}.pth", "{0}.pt"),
    *("optimizer-step-{0}.pt", "last.pt", "best.pt", "step-{0}-v1.pt", "step{0}_seed{1}.pt"),
]


@pytest.mark.parametrize("seed", range(60))
def test_prune_removes_neither_the_latest_nor_the_newest_of_a_series_nor_the_last_sound_step(seed):
    rng, runs, newest = random.Random(seed), Runs(), {}
    templates = rng.sample(TEMPLATES, rng.randint(1, 5))
    rules = rng.choice([{"keep_last": 1}, {"keep_last": 2}, {"keep_every": 4}, {"keep_younger": 1}])
    for _ in range(rng.randint(1, 25)):
        template, number, other = rng.choice(templates), rng.randint(1, 9), rng.randint(0, 2)
        name, marks = template.format(number, other), rng.choice(["", "", "+", "!", f"#{number}", f"#{other}"])
        put(runs, name + marks)
        if rng.random() < 0.2:
            runs.spoil(f"m/{name}")
        series = template.format("N", other if "seed" in template else "N").partition("/")[0]
        place = (other if "epoch_" in template else 0, number)
        newest[series] = max(newest.get(series, ()), (place, name.partition("/")[0]))
    latest = runs.models.latest_name(runs.tree, "m")
    latest_files = latest and runs.models.step(runs.tree, "m").paths
    timeline = runs.models.timeline(runs.tree, "m")
    sound = [[each for each in members if not timeline.obstacle(each)][-1:] for members in timeline.series.values()]
    for verdict in pruning.plan(runs.tree, runs.models, "m", Policy(**rules)):
        for path in () if verdict.reason else verdict.step.paths:
            runs.put("/".join(path), None)
    left = {("m", name) for name in runs.tree.children["m"].children}
    assert left >= {("m", name) for _, name in newest.values()}
    assert left >= {("m", name) for last in sound for listing in last for name, _ in listing.entries}
    assert left >= set(latest_files or ())
