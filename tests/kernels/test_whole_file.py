import fcntl
import resource

import pytest

from midspan.kernels.whole_file import write_whole


def test_a_private_file_and_its_new_folder_are_their_owners_alone(tmp_path):
    write_whole(path := tmp_path / "site" / "key.pem", b"a", memoryview(b"b"), private=True)
    assert (path.read_bytes(), path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (b"ab", 0o600, 0o700)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    write_whole(path := tmp_path / "costs.json", b"old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        try:
            write_whole(path, bytes(2000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_dead_writers_part_is_removed_and_a_live_ones_is_kept(tmp_path):
    (tmp_path / "[a].1.partial").touch()
    with (live := tmp_path / "[a].2.partial").open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        write_whole(path := tmp_path / "[a].weights", b"new")
    assert set(tmp_path.iterdir()) == {path, live}
