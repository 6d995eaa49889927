"""zstd, set for each kind of data that the store holds."""

import sys
import threading
from collections.abc import Callable

from ckptfs.store.backends.interface import Bytes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Compress = Callable[[Bytes], bytes]

_Option = zstd.CompressionParameter
_LITERAL_COMPRESSION = 1002  # ZSTD_c_literalCompressionMode, which Python has no name for
# A plane has few repeats, so looking for them is time lost: nearly all the gain is from entropy coding.
_FEW_REPEATS: dict[int, int] = {_Option.min_match: 7, _Option.hash_log: 6}


def _compressor(options: dict[int, int]) -> Compress:
    contexts = threading.local()

    def compress(data: Bytes) -> bytes:
        if not hasattr(contexts, "own"):
            contexts.own = zstd.ZstdCompressor(options={_Option.compression_level: 1, **options})
        context: zstd.ZstdCompressor = contexts.own
        return context.compress(data, context.FLUSH_FRAME)

    return compress


general = _compressor({})
differences = _compressor(_FEW_REPEATS)  # their high planes are runs of zeros
# This looks only every 32 bytes, at which zstd would turn entropy coding off unless told otherwise.
numbers = _compressor({**_FEW_REPEATS, _Option.target_length: 32, _LITERAL_COMPRESSION: 1})
decompress = zstd.decompress
