import sys

import pytest

from midspan.shared.host.folders import cache_home, data_home


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_the_folders_are_the_same_on_every_system_and_are_not_made_by_asking(tmp_path, monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.delenv("XDG_DATA_HOME")
    assert (cache_home(), data_home()) == (tmp_path / ".cache/midspan", tmp_path / ".local/share/midspan")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "b"))
    assert (cache_home(), data_home()) == (tmp_path / "a/midspan", tmp_path / "b/midspan")
    assert not list(tmp_path.iterdir())
