"""What a name in runs/ says: whether it is temporary, which save it belongs to, and the number of its step."""

import re
from typing import NamedTuple

_TEMPORARY = re.compile(
    r"""
      \.tmp[0-9A-Za-z]{6}                                         # safetensors
    | tmp-checkpoint-\d+                                          # Trainer
    | .*\.orbax-checkpoint-tmp(-\d+)? | checkpoint_tmp            # Orbax, Flax
    | (.*-\d+|.*ckpt|variables)_temp | .*_temp_[0-9a-f]{32} | .*\.tempstate\d+   # TensorFlow
    | (.*\.)?part-\d{5}-of-\d{5}\.(index|data-\d{5}-of-\d{5})
    | tmp\.(pth\.tar|pth|pt)                                      # timm
    | tmp[0-9a-z][0-9a-z_]{7}(\.\w+)?                             # tempfile, but not Trainer's tmp_trainer
    | \..+\.\w+\.[0-9A-Za-z]{6} | \.~tmp~                         # rsync
    | \.nfs[0-9a-f]{8,} | \.fuse_hidden[0-9a-f]+
    | .*\.tmp([-._]?[-._0-9a-f]+|\.[a-z.]+)? | (step|checkpoint)[-_]?\d+[-_]tmp
    | .+\.(temp|part|partial|incomplete|crdownload)
    | .*\.conflict-[0-9a-f]{12}(\..*)?                            # a save that lost its name, until its user picks
    """,
    re.VERBOSE | re.DOTALL,
)

# A file that ends so is broken if no adapter knows it. The others are also used by formats that ckptfs does not read.
STRICT_SUFFIXES = (".pt", ".pth", ".pth.tar", ".safetensors", ".npy", ".npz", ".h5", ".hdf5", ".keras")
_SUFFIXES = (*STRICT_SUFFIXES, ".ckpt", ".params", ".distcp", ".msgpack", ".pdparams", ".gguf", ".nemo")

_SUFFIX = re.compile(r"(?<=.)(\.weights(?=\.h5$))?(\.(ckpt|pth?|safetensors))?\.(?=\d*[A-Za-z])[0-9A-Za-z]{1,11}$")
_STEP_SUFFIX = re.compile(r"\.(step|ckpt|cp|iter|epoch|rank)\d+$")
_SHARD_INDEX = re.compile(r"(.+)(\.(?:safetensors|bin|pt|h5|msgpack))\.index(\.\w+|)\.json")
_KERAS_SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5")
_PIECES = [  # files that are saved together: text that rules most names out quickly, their names, the name they share
    (".json", _SHARD_INDEX, r"\1\3\2"),
    ("-of-", re.compile(r"(.+?)(?:\.safetensors)?[-_.]\d{3,}-of-\d+((?:\.\w+){1,2})"), r"\1\2"),
    (".data-", re.compile(r"(.+)\.data-\d+-of-\d+"), r"\1.index"),
    ("-of-", re.compile(r"(.+)-\d{5}-of-\d{5}"), r"\1"),  # TensorFlow's V1 format
    (".json", re.compile(r"(.+)\.weights\.json"), r"\1.weights.h5"),
    ("consolidated", re.compile(r"(consolidated)\.\d\d(\.\w+)"), r"\1\2"),
    (".distcp", re.compile(r"__\d+_\d+\.distcp"), "distributed.distcp"),
    (".metadata", re.compile(r"\.metadata"), "distributed.distcp"),
]

_LIKELY = re.compile(
    r"""
      (?!\._) .* (model|weights|optim|state|checkpoint|ckpt|epoch|step) .* \.(bin|pkl|tar|torch|index|states)
    | \.metadata | .+-(key|weight) | .+\.weights\.json
    | (\w+[-_.])? (checkpoint|ckpt|step|epoch|iter) [-_=]? \d+
    """,
    re.VERBOSE,
)

_WORDS = ("global_step", "globalstep", "step", "iteration", "iter", "checkpoint", "ckpt", "cp", "epoch")  # best first
_WORDED = re.compile(
    rf"""
    (?: (?<![A-Za-z]) | (?=[A-Z][a-z]) ) (?i: ({"|".join(_WORDS)}) ) [-_=.\ ]? ([0-9]+)
    (?! [0-9] | \.[0-9] | -of-[0-9] )     # a metric, a shard
    (?= [^A-Za-z] | $ | [A-Za-z]{{3}} )   # 10k, 1e-4
    (?! [a-f][0-9a-f]{{3}} )              # a hash
    """,
    re.VERBOSE,
)
_WRITERS = [  # each is matched against the whole name
    (re.compile(r"(?P<rest>checkpoint)_[0-9]{1,4}_(?P<n>[0-9]+)\.pt"), "step"),  # fairseq
    (re.compile(r"ep[0-9]+-ba(?P<n>[0-9]+)(?P<rest>-rank[0-9]+|)(\.pt)?"), "step"),  # Composer
]
_FALLBACKS = [
    (re.compile(r"(?P<rest>\D*?)[-_.]?(?P<n>[0-9]{2,})-[0-9]+\.[0-9]+(\.weights)?\.(keras|h5|hdf5)"), "epoch"),
    (re.compile(r"(?P<rest>weights|model)\.(?P<n>[0-9]{2,})(\.weights)?\.(keras|h5|hdf5)"), "epoch"),
    (re.compile(r"(?P<rest>.+)-(?P<n>[0-9]{4,})\.params"), "epoch"),  # MXNet
    (re.compile(r"(?P<rest>model)-(?P<n>[0-9]+)\.index"), "step"),  # TensorFlow 1
    (re.compile(r"(?P<rest>model)_(?P<n>[0-9]{7})\.pth"), "step"),  # Detectron2
]
DATE = r"""
      (19|20)\d\d (?P<gap>[-_]?) (0[1-9]|1[0-2]) (?P=gap) (0[1-9]|[12]\d|3[01]) (\d\d){0,3} (?!\d)
    | 1[5-9]\d{5} (?!000) \d{3} (\d{3})? (?!\d)   # seconds since 1970; a round number is a count
"""
_DATE = re.compile(DATE, re.VERBOSE)
_COUNTS_NO_STEPS = re.compile(r"(?i)(?<![a-z])(seed|fold|version|shard|rank)s?$")


_BEST = re.compile(r"(?<![A-Za-z])(best|BEST)(?![a-z])|Best(?![a-z])")
_AIDE = re.compile(
    r"""
      (?i: (?<![a-z]) (ema|swa|avg|averaged?|disc(riminator)?|critic|net_?d) (?![a-z]) ) | (?<![A-Za-z]) D (?![A-Za-z])
    | ^ (do?|WD|DUR) _ (?!model)      # the discriminators of HiFi-GAN and of VITS 2
    """,
    re.VERBOSE,
)
_DATA = re.compile(
    r"(?i)(?<![a-z])(pred(iction)?s|embeddings|features|logits|outputs|samples|activations|buffer|cache|stats)(?![a-z])"
)
_BY_PRODUCT = re.compile(
    r"""(?ix)
      .*\.(log|out|err|csv|tsv|jsonl|ndjson|wandb|md|html|pdf|png|jpe?g|gif|svg|webp|wav|mp[34]|lock|pid)
    | .*tfevents.* | (.*[-_./])?(log|stdout|stderr)(\.txt)? | (.*/)?\.DS_Store
    | .*(eval|result|metric|prediction|sample|score|report|summary|log|note|readme).*\.(json|txt|ya?ml|npy)
    """
)
_PRETRAINED = re.compile(r"((diffusion_)?pytorch_|adapter_|tf_|flax_)?model(\.\w+)?\.(safetensors|bin|h5|msgpack)")
_PRETRAINED_PART = re.compile(r".+\.(json|txt|model|py|jinja|tiktoken|spm|codes)|README\.md")
_PRETRAINED_FOLDER = re.compile(r"[0-9]+_[A-Z]\w+|\w*tokenizer\w*|\w*chat_templates")


class Numbered(NamedTuple):
    number: int
    unit: str  # "step", "epoch", or empty for a bare integer
    rest: str  # the name without its number and suffix: "generator"


def is_temporary(name: str) -> bool:
    """Whether a writer uses this name for a file or directory that it will rename or remove."""
    return bool(_TEMPORARY.fullmatch(name))


def is_shard_index(name: str) -> bool:
    return bool(_SHARD_INDEX.fullmatch(name))


def names_a_checkpoint(name: str) -> bool:
    """Whether a file is meant as a checkpoint or a piece of one, whatever its bytes are."""
    if name.endswith(_SUFFIXES) or name == "pytorch_model.bin":
        return not name.startswith("._")  # macOS keeps attributes under such names
    return ("-of-" in name and ".data-" in name) or (".index." in name and is_shard_index(name))


def suggests_a_checkpoint(name: str) -> bool:
    """For a file that has not been read: whether checkpoints are commonly named so, though other files are too."""
    return bool(_LIKELY.fullmatch(name))


def is_called_best(name: str) -> bool:
    return bool(_BEST.search(name))


def is_aide(name: str) -> bool:
    """Whether a name is that of weights which only help to train the model: a discriminator, a critic, an average."""
    return bool(_AIDE.search(name))


def is_data(name: str) -> bool:
    """Whether arrays are named as a run's outputs or inputs, and not as its weights."""
    return name.endswith(".npy") or bool(_DATA.search(name))


def is_by_product(path: str) -> bool:
    """Whether a file is a log, a picture or an evaluation's result, which no loader needs."""
    return bool(_BY_PRODUCT.fullmatch(path))


def is_pretrained(save: str) -> bool:
    """Whether `save_pretrained` gives its weights this name."""
    return bool(_PRETRAINED.fullmatch(save))


def goes_with_pretrained(name: str, directory: bool) -> bool:
    """Whether `from_pretrained` may need this neighbour of the weights, such as a configuration or a vocabulary."""
    if directory:
        return bool(_PRETRAINED_FOLDER.fullmatch(name))
    return bool(_PRETRAINED_PART.fullmatch(name)) and (name == "README.md" or not is_by_product(name))


def save_name(name: str) -> str:
    """The one name for all the files of a save: `model.safetensors` for its shards and their index."""
    for sign, pattern, shared in _PIECES:
        if sign in name and (match := pattern.fullmatch(name)):
            return match.expand(shared)
    return name


def keras_index(name: str) -> str | None:
    """The index that this file would have as a shard. Without one it may be whole, and numbered by a callback."""
    match = _KERAS_SHARD.fullmatch(name) if name.endswith(".h5") else None
    return f"{match[1]}.weights.json" if match else None


def stem(name: str) -> str:
    """A file's name without its suffix, which may be double: `.weights.h5`, `.pth.tar`, `.ckpt.index`."""
    return name if _STEP_SUFFIX.search(name) else _SUFFIX.sub("", name)


def numbered(name: str, *, directory: bool = False, parent: str = "") -> Numbered | None:
    """The step that a name states beyond doubt, by a word or its writer's pattern. `series` reads the others."""
    text = name if directory else stem(name)
    if text.isascii() and text.isdigit():
        return None if _DATE.match(text) or _COUNTS_NO_STEPS.search(parent) else Numbered(int(text), "", "")
    return _by_pattern(_WRITERS, name) or _by_word(text) or _by_pattern(_FALLBACKS, name)


def _by_word(text: str) -> Numbered | None:
    matches = [match for match in _WORDED.finditer(text) if not _DATE.match(text, match.start(2))]
    if not matches:
        return None
    best = min(matches, key=lambda match: _WORDS.index(match[1].lower()))
    rest = "_".join(filter(None, (piece.strip("-_. ") for piece in _WORDED.split(text)[::3])))
    return Numbered(int(best[2]), "epoch" if best[1].lower() == "epoch" else "step", rest)


def _by_pattern(patterns: list[tuple[re.Pattern[str], str]], name: str) -> Numbered | None:
    for pattern, unit in patterns:
        match = pattern.fullmatch(name)
        if match and not _DATE.match(name, match.start("n")) and not _COUNTS_NO_STEPS.search(match["rest"]):
            return Numbered(int(match["n"]), unit, match["rest"].strip("-"))
    return None
