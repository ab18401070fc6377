import pytest

from lbm_jax.io import atomic, cache


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def write():
        with atomic.replacing(tmp_path / "file") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    atomic.write_bytes(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_the_first_of_two_builders_of_a_folder_wins(tmp_path):
    with atomic.creating_folder(tmp_path / "raced") as slow:
        (slow / "who").write_text("slow")
        with atomic.creating_folder(tmp_path / "raced") as quick:
            (quick / "who").write_text("quick")
    assert (tmp_path / "raced/who").read_text() == "quick"


def test_a_failed_build_leaves_no_entry():
    with pytest.raises(ZeroDivisionError):
        cache.entry("test", "failed", lambda folder: 1 / 0)
    assert (cache.entry("test", "failed", lambda folder: (folder / "whole").touch()) / "whole").exists()
