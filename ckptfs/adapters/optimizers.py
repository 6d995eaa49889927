"""Tells from a name whether something is an optimizer's. Every format and the cache ask here."""

import re

# Inside a longer name, and not "optimized".
_MENTION = re.compile(r"optim(i[sz]er|s?(?![a-z]))|(?<![a-z])opt_state(?![a-z])|^opt$", re.IGNORECASE)

# These two decide what is shown as the group `optimizer`, so a change to either moves users' paths.
KEYS = frozenset(
    {"optimizer", "optimizers", "optimizer_state_dict", "optimizer_state", "optimizer_states", "optim", "opt"}
)
FILE_STEM = re.compile(r"opt(im(i[sz]er)?)?(_state(_dict)?)?")

# The names that the frameworks give an optimizer by default.
KERAS_NAME = re.compile(r"(ada(delta|factor|grad|m|max|mw)|ftrl|lamb|lion|muon|nadam|rmsprop|sgd)(_[0-9]+)?", re.I)
TENSORFLOW_NAME = r"(Adam|Nadam|Momentum|RMSProp|RMSprop|(Proximal)?Adagrad|Adadelta|Ftrl|SGD|LAMB)\w*"


def is_optimizer(*names: str) -> bool:
    """Whether the name of a file, a group, an attribute or a tensor says that it is an optimizer's."""
    return any(map(_MENTION.search, names))
