import sys

from ckptfs import adapters
from ckptfs.adapters import registry


def test_a_format_in_a_folder_is_found(tmp_path, monkeypatch):
    known = registry.all_adapters()
    (folder := tmp_path / "made_up").mkdir()
    (folder / "__init__.py").touch()
    (folder / "reader.py").write_text("ADAPTER = 'made up'")
    monkeypatch.setattr(adapters, "__path__", [*adapters.__path__, str(tmp_path)])
    try:
        assert registry.all_adapters.__wrapped__() == (*known, "made up")
    finally:
        for name in ("made_up", "made_up.reader"):
            sys.modules.pop(f"{adapters.__name__}.{name}", None)
