"""Real checkpoints to time: distilgpt2 fine-tuned with AdamW, at two steps 100 apart. Made once, then kept."""

from pydoc_data.topics import topics

import torch

from tests.servers import REPOSITORY

KEPT = REPOSITORY / ".tools" / "workloads"
STEPS = (10, 110)


def training_states():
    paths = [KEPT / f"distilgpt2-{step}.pt" for step in STEPS]
    if not paths[-1].exists():
        _fine_tune(dict(zip(STEPS, paths, strict=True)))
    return [torch.load(path) for path in paths]


def workloads():
    """The first and the second step of each kind of work."""
    first, second = training_states()
    frozen = {name: (second if ".h.5." in name else first)["model"][name] for name in first["model"]}
    return {
        "training state": (first, second),
        "bf16": (_bf16(first["model"]), _bf16(second["model"])),
        "frozen": (first["model"], frozen),
    }


def _bf16(weights):
    converted = {}  # tied weights stay tied
    return {name: converted.setdefault(value.data_ptr(), value.bfloat16()) for name, value in weights.items()}


def _fine_tune(paths):
    import transformers

    KEPT.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step in range(1, STEPS[-1] + 1):
        batch = torch.stack([tokens[start : start + 64] for start in torch.randint(len(tokens) - 64, (2,))])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in paths:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, KEPT / "partial")
            (KEPT / "partial").rename(paths[step])


if __name__ == "__main__":
    training_states()
