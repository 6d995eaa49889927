"""The version of the parsers, which tells an index that they would now work out differently.

Each stored file names the version that indexed it. When a fix changes what a parser says of a file that may be stored
already, add an entry to `_FIXES`. Files of the other formats keep their stored index, and are not read again.
"""

NO_FORMAT = ""  # for a fix that recognises files which no adapter claimed before, as a new adapter does
NOT_CLOSED = "is unfinished: its writer has not closed it"

# The formats that each version changed, from version 1 on.
_FIXES = ({NO_FORMAT, "torch", "keras", "hdf5"},)
# The reasons for which an earlier version took whole files to be cut short. No other such verdict is overturned,
# because it may come from a write that failed, which the bytes do not show.
DOUBTFUL = frozenset({NOT_CLOSED})

PARSER_VERSION = len(_FIXES)


def is_outdated(format: str, version: int) -> bool:
    """Return whether a fix since `version` may change the index of a file that it took to be of this format."""
    return any(format in formats for formats in _FIXES[version:])
