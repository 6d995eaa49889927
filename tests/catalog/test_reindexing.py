"""Files that an older parser indexed."""

import numpy as np
import pytest
from msgspec.structs import replace

from ckptfs.adapters import registry, versions
from ckptfs.adapters.arrays import to_numpy
from ckptfs.adapters.layout import Layout
from ckptfs.adapters.sources import BytesSource
from ckptfs.operations.view import view_of
from ckptfs.store.log.entries import find
from ckptfs.writing import cutting
from ckptfs.writing.saver import NewFile, Saver
from tests.adapters.reading import layout_of, saved
from tests.adapters.unusual_files import hdf5_at_each_stage, scripted_with_an_empty_buffer
from tests.storing import checkpoint, floats


@pytest.fixture
def save_as_before(connect, monkeypatch):
    """Stores a file with the index that an older parser gave it."""

    def save(name, data, layout):
        with monkeypatch.context() as patch:
            patch.setattr(cutting, "PARSER_VERSION", 0)
            Saver(connect()).save({("m", name): NewFile(BytesSource(data), layout=layout)})

    return save


def misnamed(data):
    layout = layout_of(data)
    return replace(layout, tensors=tuple(replace(each, name=each.name + ".0") for each in layout.tensors))


def test_an_old_index_is_worked_out_again_from_the_headers_once_for_each_cache(connect, save_as_before, tmp_path):
    import torch

    state = {f"w{n}": torch.from_numpy(floats(n, 50_000)) for n in range(40)}
    save_as_before("step-1.pt", data := saved(state), misnamed(data))
    store = connect(cache_dir=tmp_path / "kept")
    commits = store.log.state.number
    assert list(view_of(store).step("m/1").arrays()) == list(state)
    assert store.fetched_bytes < 20_000
    assert store.log.refresh().number == commits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "inspect", pytest.fail)
        arrays = view_of(again := connect(cache_dir=tmp_path / "kept")).step("m/1").arrays()
    assert again.fetched_bytes == 0
    np.testing.assert_array_equal(to_numpy(arrays["w7"]), state["w7"])


def test_files_that_were_in_no_format_or_not_closed_become_whole_steps(connect, save_as_before, tmp_path):
    scripted, state = scripted_with_an_empty_buffer()
    stages, not_closed = hdf5_at_each_stage(tmp_path), Layout("hdf5", problem=versions.NOT_CLOSED, truncated=True)
    save_as_before("step-1.pt", scripted, Layout())
    save_as_before("step-2.h5", stages["flushed"], not_closed)
    save_as_before("step-3.h5", stages["written"], not_closed)
    view = view_of(connect())
    assert [step.complete for step in view.models.steps(view.runs, "m")] == [True, True, False]
    assert view.step("m/1").arrays().keys() == state.keys()
    assert (view.step("m").name, list(view.step("m").arrays())) == ("2", ["w"])


@pytest.mark.parametrize("format", ["torch", ""])
def test_a_file_whose_write_failed_stays_cut_short_though_it_parses(connect, save_as_before, format):
    data, _ = scripted_with_an_empty_buffer()
    save_as_before("step-1.pt", data, Layout(format, problem="is cut short: No space left on device", truncated=True))
    assert not view_of(connect()).step("m/1").complete


def test_current_indexes_and_formats_that_no_fix_touched_are_not_parsed(connect, save_as_before, monkeypatch):
    save_as_before("step-1.safetensors", data := checkpoint(w=floats(0)), layout_of(data))
    files = {"step-2.pt": scripted_with_an_empty_buffer()[0], "step-3.msgpack": bytes(5000)}
    Saver(connect()).save({("m", name): NewFile(BytesSource(data)) for name, data in files.items()})
    monkeypatch.setattr(registry, "inspect", pytest.fail)
    view = view_of(connect())
    assert [bool(step.grouping.model) for step in view.models.steps(view.runs, "m")] == [True, True, False]
    assert find(view.runs, ("m", "step-2.pt")).content.parser == versions.PARSER_VERSION


def test_the_old_index_stands_where_the_new_parser_finds_nothing(connect, save_as_before, monkeypatch):
    data, state = scripted_with_an_empty_buffer()
    save_as_before("step-1.pt", data, layout_of(data))
    monkeypatch.setattr(registry, "inspect", lambda *_, **__: Layout("torch", problem="is past a new limit"))
    assert view_of(connect()).step("m/1").arrays().keys() == state.keys()


def test_a_mount_stores_the_version_of_its_parsers(mount, connect):
    here = mount()
    (here.runs / "step-1.safetensors").write_bytes(checkpoint(w=floats(0)))
    assert find(connect().log.state.root, ("step-1.safetensors",)).content.parser == versions.PARSER_VERSION
