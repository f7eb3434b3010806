import gzip
import os
import sys

import pytest

from experiments.outputs import open_output
from nmt_jax import UserError


@pytest.fixture
def path(tmp_path):
    (tmp_path / "text").write_text("old\n")
    return tmp_path / "text"


def write(output, *inputs):
    with open_output(str(output), inputs) as file:
        file.write(b"new\n")


def test_an_open_file_is_written_through(path):
    with path.open("r+b", buffering=0) as file:
        file.read()
        path.with_name("link").symlink_to(f"/dev/fd/{file.fileno()}")
        write(f"/dev/fd/{file.fileno()}")
        write(path.with_name("link"))
        file.write(b"end\n")
    assert path.read_text() == "old\nnew\nnew\nend\n"


def test_an_input_is_refused_by_any_route(path, monkeypatch):
    os.link(path, hard := path.with_name("hard"))
    (soft := path.with_name("soft")).symlink_to(path)
    with path.open() as reading, path.open("a") as appending, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", reading)
        patch.setattr(sys, "stdout", appending)
        opened = f"/dev/fd/{appending.fileno()}"
        for route in [(hard, path), (soft, path), (path, "-"), ("-", path), (opened, soft)]:
            with pytest.raises(UserError, match="one of the inputs"):
                write(*route)
    assert path.read_text() == "old\n"


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_keeps_its_permissions_and_links(path, link):
    path.chmod(0o640)
    link(path, other := path.with_name("other"))
    write(other)
    assert path.read_text() == "new\n" and path.stat().st_mode & 0o777 == 0o640
    assert other.samefile(path) and len(list(path.parent.iterdir())) == 2


def test_a_second_writer_is_refused_and_spoils_nothing(path):
    with open_output(str(path), []) as file:
        file.write(b"first\n")
        with pytest.raises(UserError, match="Another process is writing"):
            write(path)
    assert path.read_text() == "first\n"


def test_a_suffix_compresses_and_an_archive_is_refused(tmp_path):
    write(tmp_path / "out.gz")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"new\n"
    with pytest.raises(UserError, match="archive"):
        write(tmp_path / "out.zip")
