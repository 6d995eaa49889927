import io
import random
import tarfile

import ml_dtypes
import msgspec
import numpy as np
import pytest

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, to_numpy
from ckptfs.adapters.containers.hdf5 import datasets
from ckptfs.adapters.layout import MAX_NESTING, Layout
from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import Damaged, FormatError, StoreError
from tests.adapters.fuzzing import assert_survives_damage

VALUES = np.random.default_rng(0).normal(size=(23, 17)).astype("float32")


@pytest.fixture(params=["earliest", "latest"])
def create(request, tmp_path):
    """Opens a new file, in the oldest and in the newest form of the format."""
    import h5py

    return lambda **options: h5py.File(tmp_path / "file.h5", "w", libver=request.param, **options)


@pytest.fixture
def written(tmp_path):
    return (tmp_path / "file.h5").read_bytes


def read(data):
    source = BytesSource(data)
    layout = msgspec.msgpack.decode(msgspec.msgpack.encode(registry.inspect(source)), type=Layout)
    return layout, {tensor.name: to_numpy(bind(tensor, lambda _: source)) for tensor in layout.tensors}


def assert_reads_as_h5py_does(data):
    import h5py

    layout, arrays = read(data)
    assert (layout.format, layout.problem) == ("hdf5", "")
    assert {tensor.group for tensor in layout.tensors} == {""}
    with h5py.File(io.BytesIO(data)) as file:
        names = []
        file.visit(names.append)
        assert set(arrays) == {name for name in names if isinstance(file[name], h5py.Dataset)}
        for name, array in arrays.items():
            expected = np.asarray(file[name][()], file[name].dtype.newbyteorder("<"))
            np.testing.assert_array_equal(array, expected, err_msg=name, strict=True)
    return layout


def create_with(file, name, values, configure):
    import h5py

    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    configure(settings)
    kind, space = h5py.h5t.py_create(values.dtype), h5py.h5s.create_simple(values.shape)
    h5py.Dataset(h5py.h5d.create(file.id, name.encode(), kind, space, settings))[...] = values


def add_every_storage(file):
    import h5py

    file["group/contiguous"], file["scalar"], file["empty"] = VALUES, 2.5, np.zeros((0, 3))
    create_with(file, "compact", VALUES[:2], lambda plist: plist.set_layout(h5py.h5d.COMPACT))
    create_with(file, "early", VALUES, lambda plist: (plist.set_chunk((9, 9)), plist.set_alloc_time(1)))
    file.create_dataset("one chunk", data=VALUES, chunks=VALUES.shape, compression="gzip")
    file.create_dataset("fixed", data=VALUES, chunks=(9, 9), maxshape=(40, 40), compression="lzf", shuffle=True)
    file.create_dataset("growing", data=VALUES > 0, chunks=(9, 9), maxshape=(23, None), fletcher32=True)
    file.create_dataset("growing both", data=VALUES * 1j, chunks=(9, 9), maxshape=(None, None))
    file.create_dataset("sparse", (9, 9), ">i2", chunks=(4, 4), fillvalue=7)[5, 5] = 1
    file.create_dataset("unwritten", (4, 5), ">f8", fillvalue=1.5)
    file.create_dataset("unwritten chunks", (4, 5), "f4", chunks=(2, 2), fillvalue=-1)
    file.create_dataset("zeros", (4, 5), "i8")


@pytest.mark.parametrize("user_block", [0, 512, 4096])
def test_every_kind_of_storage_is_read(create, written, user_block):
    with create(userblock_size=user_block) as file:
        add_every_storage(file)
    layout = assert_reads_as_h5py_does(written())
    span = next(span for span in layout.spans if span.key == "group/contiguous")
    assert (written()[span.offset :][: span.length], span.width) == (VALUES.tobytes(), 4)


def test_every_dtype_is_read_in_both_byte_orders(create, written):
    import h5py

    with create() as file:
        for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "?", "S5"):
            for order in "<>":
                file[order + code] = (abs(VALUES) * 50).astype(order + code)
        file["complex"] = (VALUES + 1j * VALUES[::-1]).astype(">c8")
        file["type"] = np.dtype("f4")
        file.create_dataset("of a named type", data=VALUES, dtype=file["type"])
        file.create_dataset("enum", data=[1, 5], dtype=h5py.enum_dtype({"a": 1, "b": 5}, "i2"))
    assert_reads_as_h5py_does(written())


def test_opaque_data_is_bfloat16_only_where_it_is_marked(create, written):
    with create() as file:
        file["marked"] = file["unmarked"] = VALUES.astype(ml_dtypes.bfloat16)
        file["marked"].attrs.update({f"other {number}": number for number in range(20)}, dtype="bfloat16")
    layout, arrays = read(written())
    assert list(arrays) == ["marked"] and "'unmarked'" in layout.problem
    np.testing.assert_array_equal(arrays["marked"], VALUES.astype(ml_dtypes.bfloat16), strict=True)


def test_random_chunkings_and_filters_are_read(create, written):
    rng = random.Random(1)
    with create() as file:
        for number in range(120):
            shape = [rng.randint(1, 14) for _ in range(rng.randint(1, 3))]
            dataset = file.create_dataset(
                str(number),
                shape,
                rng.choice(["<f4", ">f8", "u1", ">i2"]),
                chunks=tuple(rng.randint(-(-size // 4), size) for size in shape),
                maxshape=[rng.choice([size, size + 9, None]) for size in shape],
                compression=rng.choice([None, "gzip", "lzf"]),
                shuffle=rng.random() < 0.5,
                fletcher32=rng.random() < 0.5,
                fillvalue=rng.choice([None, 3]),
            )
            window = tuple(slice(rng.choice([0, 0, size // 2]), None) for size in shape)
            dataset[window] = np.random.default_rng(number).integers(0, rng.choice([2, 250]), dataset[window].shape)
            if rng.random() < 0.2:
                dataset.resize([max(1, size - 2) for size in shape])
    assert_reads_as_h5py_does(written())


def test_large_indexes_and_chunks_are_read(create, written):
    with create() as file:
        for name, limits in {"fixed": (60, 60), "growing": (60, None), "growing both": (None, None)}.items():
            file.create_dataset(name, data=np.arange(3600).reshape(60, 60), chunks=(1, 1), maxshape=limits)
        for name, limit in {"paged": 600_000, "paged and growing": None}.items():
            dataset = file.create_dataset(name, (600_000,), "i4", chunks=(1,), maxshape=(limit,))
            for at in (2, 300, 5000, 140_000, 141_100, 300_000, 599_999):
                dataset[at] = at
        noise = np.random.default_rng(0).integers(0, 256, (3 << 20) + 1, "u1")
        file.create_dataset("checked", data=noise, chunks=noise.shape, fletcher32=True)
    _, arrays = read(written())
    for name in ("fixed", "growing", "growing both"):
        np.testing.assert_array_equal(arrays[name].ravel(), np.arange(3600))
    for name in ("paged", "paged and growing"):
        found = np.flatnonzero(arrays[name])
        assert found.tolist() == arrays[name][found].tolist() == [2, 300, 5000, 140_000, 141_100, 300_000, 599_999]
    np.testing.assert_array_equal(arrays["checked"], noise)


def test_a_table_with_a_fill_value_and_few_rows_written_is_read(create, written):
    with create() as file:
        file.create_dataset("table", (20_000, 4), ">f4", chunks=(1, 3), fillvalue=np.nan)[7:9] = VALUES[:2, :4]
    assert len(assert_reads_as_h5py_does(written()).tensors[0].parts) == 5


def test_a_log_of_one_number_to_a_chunk_is_read(create, written):
    with create() as file:
        file.create_dataset("log", data=np.arange(6000).astype("u1"), chunks=(1,), maxshape=(None,))
    assert len(registry.inspect(BytesSource(written())).tensors[0].parts) == 6000


def test_past_the_limit_on_chunks_the_other_datasets_are_read(create, written, monkeypatch):
    monkeypatch.setattr(datasets, "_MAX_CHUNKS", 22)
    with create() as file:
        file.create_dataset("rows", data=VALUES, chunks=(1, 17))
        file["w"] = VALUES
    layout, arrays = read(written())
    assert list(arrays) == ["w"] and layout.problem == "left out: 'rows' takes the file past 22 chunks"


@pytest.mark.parametrize("track_order", [False, True])
def test_a_large_group_is_read(create, written, track_order):
    names = [f"{number * 7919 % 3000} é{'x' * 300}" for number in range(3000)] + ["long" * 2000]
    with create(track_order=track_order) as file:
        for number, name in enumerate(names):
            file[name] = number
    _, arrays = read(written())
    assert arrays == {name: number for number, name in enumerate(names)}
    assert not track_order or list(arrays) == names


def test_links_keep_their_names_and_cycles_end(create, written):
    import h5py

    with create() as file:
        file["g/w"] = VALUES
        file["tied"], file["g/up"] = file["g/w"], file
        for name, target in {"soft": "/g/w", "g/near": "w", "a": "/b", "b": "/a", "lost": "/no", "dir": "/g"}.items():
            file[name] = h5py.SoftLink(target)
    layout, arrays = read(written())
    assert set(arrays) == {"g/w", "tied", "soft", "g/near"} and len(layout.spans) == 1
    assert all(np.array_equal(array, VALUES) for array in arrays.values())


@pytest.mark.parametrize(
    "kind", ["external link", "external storage", "virtual dataset", "scaleoffset", "varying length", "records"]
)
def test_what_cannot_be_shown_is_named_and_the_rest_is_read(create, written, tmp_path, kind):
    import h5py

    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["w"] = VALUES
    virtual = h5py.VirtualLayout(VALUES.shape, "f4")
    virtual[:] = h5py.VirtualSource(tmp_path / "other.h5", "w", VALUES.shape)
    with create() as file:
        file["w"] = VALUES
        {
            "external link": lambda: file.update(odd=h5py.ExternalLink(tmp_path / "other.h5", "w")),
            "external storage": lambda: file.create_dataset("odd", (4,), "u1", external=tmp_path / "other.h5"),
            "virtual dataset": lambda: file.create_virtual_dataset("odd", virtual),
            "scaleoffset": lambda: file.create_dataset("odd", data=[1, 2], scaleoffset=0),
            "varying length": lambda: file.update(odd="text"),
            "records": lambda: file.update(odd=np.zeros(2, "f4,f4")),
        }[kind]()
    layout, arrays = read(written())
    assert list(arrays) == ["w"] and "'odd'" in layout.problem and kind in layout.problem


def test_a_file_is_truncated_until_its_writer_closes_it(create, written):
    def truncated(data):
        return registry.inspect(BytesSource(data)).truncated

    with create() as file:
        file["w"] = VALUES
        assert truncated(written())
        file.flush()
        # In the older format this is, byte for byte, a finished file that has kept its mark.
        assert truncated(written()) == (file.libver[0] != "earliest")
        file["more"] = VALUES.repeat(1000)
        assert truncated(written())
    whole = written()
    assert not truncated(whole) and not truncated(whole + b"more")
    assert all(truncated(whole[:size]) for size in (8, 30, 100, len(whole) - 1))


def test_a_chunk_that_fails_its_checksum_is_an_error(create, written):
    with create() as file:
        file.create_dataset("w", data=VALUES, chunks=VALUES.shape, fletcher32=True)
    with pytest.raises(FormatError, match="checksum"):
        read(written().replace(VALUES[3].tobytes(), VALUES[4].tobytes()))


def test_nesting_is_read_up_to_the_limit(create, written):
    for depth, problem in ((MAX_NESTING, ""), (MAX_NESTING + 1, f"has groups nested more than {MAX_NESTING} deep")):
        with create() as file:
            file["g/" * depth + "w"] = 1
        assert read(written())[0].problem == problem


def test_an_archive_that_holds_an_hdf5_file_is_not_one(create, written):
    create().close()
    archive, member = io.BytesIO(), tarfile.TarInfo("file.h5")
    member.size = len(written())
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member, io.BytesIO(written()))
    assert registry.inspect(BytesSource(archive.getvalue())).format == ""


@pytest.mark.parametrize("error", [StoreError, Damaged, OSError])
def test_a_failure_to_read_is_not_blamed_on_the_file(create, written, error):
    from ckptfs.adapters.keras import h5_file

    class Failing(BytesSource):
        def read(self, offset, length):
            if offset > 100:
                raise error("no bytes")
            return super().read(offset, length)

    with create() as file:
        file["w"] = VALUES
    with pytest.raises(error, match="no bytes"):
        h5_file.inspect(Failing(written()))


def test_damaged_files_give_a_reason(create, written):
    with create() as file:
        add_every_storage(file)
    assert_survives_damage(written(), seed=3, rounds=100)
