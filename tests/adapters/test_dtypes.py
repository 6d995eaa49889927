import subprocess
import sys

import ml_dtypes
import numpy as np

from ckptfs.adapters.dtypes import itemsize, numpy_dtype


def test_each_extended_dtype_has_the_size_that_ml_dtypes_gives_it():
    names = [name for name in ml_dtypes.__all__ if name.startswith(("bfloat", "float", "int2", "int4", "uint4"))]
    assert len(names) > 10
    assert [itemsize(name) for name in names] == [np.dtype(numpy_dtype(name)).itemsize for name in names]


def test_writing_and_indexing_bfloat16_does_not_wait_for_the_import_of_ml_dtypes():
    script = """
import sys
from ckptfs.adapters import registry
from ckptfs.adapters.layout import Array
from ckptfs.adapters.sources import BytesSource
array = Array("w", "bfloat16", (4,), lambda: BytesSource(bytes(8)))
for suffix in (".safetensors", ".pt", ".h5", ".params"):
    assert registry.inspect(registry.renderers()[suffix]([array])).tensors
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
