"""The bar that inflating draws, on a real pseudo-terminal."""

import builtins
import os
import re
from contextlib import contextmanager, redirect_stderr
from tty import setraw

import pytest

from lightning_latents.storage import progress
from tests.formats.indexed_support import FIXTURES, read_all, write_mds


def states(drawn):
    """Each state of the line, without its colours and the time left."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", drawn)
    return [re.sub(r" +[-0-9]+:[-0-9:]+ *$", "", line) for line in re.split("\r +\r", plain)]


@pytest.fixture(autouse=True)
def slow_job(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("NO_COLOR", "1")  # only the part that is done is then drawn
    monkeypatch.setattr(progress, "_busy_seconds", 1.0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWINGS", 0)


@contextmanager
def terminal():
    """Gives a list that holds, afterwards, each state of the line."""
    screen, device = os.openpty()
    setraw(device)
    lines, drawn = [], b""
    with open(screen, "rb", 0) as output, open(device, "w") as stream, redirect_stderr(stream):
        yield lines
        os.write(device, b"\0")
        while not drawn.endswith(b"\0"):
            drawn += output.read(4096)
    lines += states(drawn[:-1].decode())


def bar(length):
    return ("━" * length).ljust(20)


def test_the_bar_grows_over_the_shards_and_is_wiped(tmp_path):
    folder = write_mds(tmp_path / "data", {"x": ("bytes", None)}, [[[bytes(2**21 - 999)]]] * 2, "zstd")
    with terminal() as lines:
        read_all(folder, cache_dir=tmp_path)
    assert lines == [
        "",
        f"Caching {bar(5)} shard 1 of 2, 1 MB 'shard.00000.mds.zstd'",
        f"Caching {bar(10)} shard 1 of 2, 2 MB 'shard.00000.mds.zstd'",
        "",
        f"Caching {bar(15)} shard 2 of 2, 1 MB 'shard.00001.mds.zstd'",
        f"Caching {bar(20)} shard 2 of 2, 2 MB 'shard.00001.mds.zstd'",
        "",
    ]
    with terminal() as lines:
        read_all(folder, cache_dir=tmp_path)
    assert lines == [""]


def test_litdata_chunks_show_it_too_and_it_fits_the_width(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    with terminal() as lines:
        read_all(FIXTURES / "litdata_zstd_chunk", cache_dir=tmp_path)
    assert any("shard 3 of 3" in line for line in lines)
    assert max(map(len, lines)) < 60
    assert "\n" not in "".join(lines)


def test_a_notebook_shows_it(tmp_path, monkeypatch, capsys):
    shell = type("ZMQInteractiveShell", (), {})  # the class by which rich knows a notebook
    monkeypatch.setattr(builtins, "get_ipython", shell, raising=False)
    read_all(FIXTURES / "mds_zstd", cache_dir=tmp_path)
    lines = states(capsys.readouterr().err)
    assert "shard 1 of" in lines[1]
    assert lines[-1] == ""


def test_a_quick_job_or_a_dumb_terminal_stays_silent(tmp_path, monkeypatch):
    with monkeypatch.context() as patched, terminal() as quick:
        patched.setattr(progress, "_SILENT_SECONDS", 300)
        read_all(FIXTURES / "mds_zstd", cache_dir=tmp_path / "quick")
    monkeypatch.setenv("TERM", "dumb")
    with terminal() as dumb:
        read_all(FIXTURES / "mds_zstd", cache_dir=tmp_path / "dumb")
    assert quick == dumb == [""]


def test_a_log_file_gets_no_bar(tmp_path, capfd):
    read_all(FIXTURES / "mds_zstd", cache_dir=tmp_path)
    assert capfd.readouterr() == ("", "")


def test_a_files_name_cannot_send_control_codes(tmp_path):
    with (
        terminal() as lines,
        progress.ProgressWriter(tmp_path / "new", progress.CacheWrite("a/\x1b[2J\n猫[red]")) as stream,
    ):
        stream.write(b"x")
    assert lines == ["", rf"Caching {bar(0)} 0 MB '\x1b[2J\n\u732b[red]'", ""]


def test_a_terminal_that_has_gone_does_not_end_the_run(tmp_path):
    screen, device = os.openpty()
    with open(device, "w") as stream, redirect_stderr(stream):
        writer = progress.ProgressWriter(tmp_path / "new", progress.CacheWrite("shard", 1))
        os.close(screen)
        with writer:
            writer.write(b"x")
    assert (tmp_path / "new").read_bytes() == b"x"
