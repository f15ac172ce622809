"""Downloading and caching the data sets that have a name."""

import functools
import hashlib
import http.server
import threading

import pytest

from tests.datasets.helpers import GRAY, assert_samples_equal, write_idx
from widthwise import WidthwiseError
from widthwise.datasets import catalog
from widthwise.datasets.loading import load_dataset


def test_downloads_are_checked_and_cached(tmp_path, monkeypatch):
    served, cache = tmp_path / "served", tmp_path / "cache"
    served.mkdir()
    write_idx(served)
    checksums = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in served.iterdir()
    }
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    monkeypatch.setenv("WIDTHWISE_CACHE", str(cache))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        wrong = dict.fromkeys(checksums, "0" * 64)
        for name, files in {"fashion-mnist": checksums, "mnist": wrong}.items():
            monkeypatch.setitem(catalog.BASE_URLS, name, address)
            monkeypatch.setitem(catalog.DOWNLOADS, name, files)
        try:
            assert_samples_equal(load_dataset("fashion-mnist").train, GRAY)
            with pytest.raises(WidthwiseError, match="wrong checksum"):
                load_dataset("mnist")
        finally:
            server.shutdown()
    assert not list((cache / "mnist").iterdir())
    assert_samples_equal(load_dataset("fashion-mnist").train, GRAY)
    (cache / "fashion-mnist" / "t10k-images-idx3-ubyte.gz").unlink()
    with pytest.raises(WidthwiseError, match=r"t10k-images-idx3-ubyte\.gz .* to .*cache"):
        load_dataset("fashion-mnist")
