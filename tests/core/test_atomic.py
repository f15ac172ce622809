"""The atomic writer, and every function that writes through it."""

import os
import signal
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.cli.output import write_table
from widthwise.core.atomic import write_atomically
from widthwise.report import rendering

pytestmark = pytest.mark.optimised(False)
NET, X, Y = ww.mlp(), draw_normal(6, 3), draw_normal(6, seed=1)
WRITERS = {
    "posterior.npz": lambda path: ww.posterior(NET, X, Y, noise=0.1).save(path),
    "table.csv": lambda path: write_table(path, [("a", [1, 2])]),
    "plot.svg": lambda path: rendering.save_figure(rendering.create_figure(), path),
    "report.html": lambda path: rendering.write_report(path, "Title", []),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def write_text(path, text):
    with write_atomically(Path(path)) as temporary:
        temporary.write_text(text)


@pytest.mark.parametrize("name", WRITERS)
def test_writing_keeps_modes_and_symbolic_links(name):
    target, link = Path("private/target"), Path(name)
    target.parent.mkdir()
    target.touch(0o600)
    link.symlink_to(target)
    WRITERS[name](link)
    assert link.is_symlink() and target.stat().st_size > 0 and get_mode(target) == 0o600
    assert os.listdir("private") == ["target"] and set(os.listdir()) == {"private", name}


@pytest.mark.parametrize("path", ["private", "link"])
def test_a_store_keeps_its_directory_mode_and_link(path):
    os.mkdir("private", 0o700)
    os.symlink("private", "link")
    stored = ww.store_kernel(NET, X, path=path)
    assert get_mode("private") == 0o700 and os.path.islink("link")
    np.testing.assert_allclose(stored, ww.kernel(NET, X))


def test_a_repaired_chunk_has_the_mode_of_the_stores_files():
    ww.store_kernel(NET, X, path="k.zarr")
    for file in filter(Path.is_file, Path("k.zarr").rglob("*")):
        file.chmod(0o600)
    Path("k.zarr/x_train/c/0/0").write_bytes(b"")
    assert np.array_equal(ww.store_kernel(NET, X, path="k.zarr").inputs()[0], X)
    assert get_mode("k.zarr/x_train/c/0/0") == 0o600


def test_new_content_is_private_until_it_is_complete():
    os.symlink("absent", "link")
    with write_atomically(Path("link")) as temporary:
        temporary.write_text("new")
        assert get_mode(temporary.parent) == 0o700 and not os.path.exists("absent")
    assert Path("absent").read_text() == "new" and get_mode("absent") == 0o644


def test_a_name_of_the_maximum_length_is_written():
    write_text(name := "n" * os.pathconf(".", "PC_NAME_MAX"), "new")
    assert os.listdir() == [name]


@pytest.mark.skipif(os.geteuid() != 0, reason="Changing a file's owner needs root.")
def test_owner_and_group_are_kept_or_the_group_loses_access(monkeypatch):
    Path("file").touch(0o640)
    os.chown("file", 1234, 5678)
    write_text("file", "new")
    assert (os.stat("file").st_uid, os.stat("file").st_gid, get_mode("file")) == (1234, 5678, 0o640)

    def deny_chown(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "chown", deny_chown)
    write_text("file", "newer")
    assert get_mode("file") == 0o600


def test_an_access_control_list_is_kept():
    # Linux's tags for the owner, a named user, the group, the mask and others.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    Path("file").touch()
    try:
        os.setxattr("file", "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("The file system has no POSIX ACLs.")
    write_text("file", "new")
    assert os.getxattr("file", "system.posix_acl_access") == acl


@pytest.mark.parametrize("create", [os.mkfifo, os.mkdir, lambda name: os.symlink(name, name)])
def test_a_target_that_is_not_a_regular_file_is_rejected(create):
    create("target")
    mode = os.lstat("target").st_mode
    with pytest.raises(ww.WidthwiseError, match="Cannot write target"):
        write_text("target", "new")
    assert os.listdir() == ["target"] and os.lstat("target").st_mode == mode


def test_the_next_write_removes_a_killed_writes_temporary_files():
    script = (
        "import os, pathlib\n"
        "from widthwise.core.atomic import write_atomically\n"
        "with write_atomically(pathlib.Path('file')) as temporary:\n"
        "    temporary.write_text('partial')\n"
        f"    os.kill(os.getpid(), {signal.SIGKILL})"
    )
    write_text("file", "old")
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert Path("file").read_text() == "old" and len(os.listdir()) == 2
    write_text("file", "new")
    assert Path("file").read_text() == "new" and os.listdir() == ["file"]


def test_concurrent_writers_do_not_remove_each_others_files():
    texts = [str(index) * 1000 for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_text, ["file"] * len(texts), texts))
    assert Path("file").read_text() in texts and os.listdir() == ["file"]
