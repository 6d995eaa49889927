"""File names for tensors and groups, whose own names may be any text."""

import re
from collections.abc import Container
from urllib.parse import quote, unquote

from blake3 import blake3

SHORTENED = "%~"
_MAX_BYTES = 255 - len(".safetensors")
_EMPTY = "%"
# A leading dot would hide the file. A percent sign is left alone unless it would read as an escape.
_UNSAFE = re.compile(r"[/\x00-\x1f\x7f-\x9f\ud800-\udfff]|\A\.|%(?=[0-9A-Fa-f]{2}|~)|\A%\Z")
_PLAIN = re.compile(rf"\w[\w.:-]{{0,{_MAX_BYTES - 1}}}", re.ASCII).fullmatch  # nearly every name, and quick to tell


def escape(name: str) -> str:
    """A file name, less its suffix. `unescape` reverses it, unless it had to be shortened to a prefix and a hash."""
    if _PLAIN(name):
        return name
    escaped = _UNSAFE.sub(_percent, name) or _EMPTY
    encoded = escaped.encode()
    if len(encoded) <= _MAX_BYTES:
        return escaped
    return encoded[:200].decode(errors="ignore") + SHORTENED + blake3(encoded).hexdigest(16)


def unescape(escaped: str) -> str:
    if "%" not in escaped:
        return escaped
    try:
        return "" if escaped == _EMPTY else unquote(escaped, errors="surrogatepass")
    except UnicodeDecodeError:  # not one of ours
        return escaped


def free_name(name: str, taken: Container[str]) -> str:
    """`name`, with as many underscores after it as it takes to be new."""
    while name in taken:
        name += "_"
    return name


def _percent(match: re.Match[str]) -> str:
    return "%2E" if match[0] == "." else quote(match[0], safe="", errors="surrogatepass")
