"""Every request here goes to this module's own server, on the loopback address."""

import lzma
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from seqloader import SeqLoaderError, open_episodes
from seqloader import download as downloading
from seqloader.cache.locks import lock
from seqloader.download import download
from seqloader.errors import UnreachableError, UsageError
from tests.writers import gen_dgrl

ID, NAME = "maze-level_40_S", "maze-level_40_S.tar.xz"
DATA, OTHER = (lzma.compress(np.random.default_rng(seed).bytes(5000)) for seed in (0, 1))


class Handler(BaseHTTPRequestHandler):
    """Each request takes the next of the server's `faults`."""

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else {}
        start = int(self.headers.get("Range", "bytes=0-")[len("bytes=") : -1])
        server.starts.append(start)
        data = server.data
        if self.path != "/100k/level_40/suboptimal/maze.tar.xz":
            return self.send_error(404)
        if "status" in fault or start >= len(data):
            return self.send_error(fault.get("status", 416))
        start = fault.get("start", start)
        self.send_response(206 if start else 200)
        self.send_header("ETag", f'"{hash(data)}"')
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        if fault.get("length", True):
            self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        return self.wfile.write(data[start:][: fault.get("after")])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.data, server.faults, server.starts = DATA, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("SEQLOADER_MIRROR", server.url)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(downloading, "_BASE_URL", server.url + "default")
        monkeypatch.setattr(downloading, "_RETRY_DELAYS", (0, 0))
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def held(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stop_after(server, folder, nbytes, **options):
    server.faults = [{"after": nbytes}] + [{"status": 503}] * 2
    with pytest.raises(UnreachableError, match=f"status 503.* {nbytes:,} bytes so far are kept"):
        download(ID, folder, **options)
    server.starts.clear()


def test_a_dataset_is_fetched_once_and_opens(server, tmp_path):
    (steps,) = gen_dgrl.write(tmp_path, [4])
    server.data = (tmp_path / "bigfish.tar.xz").read_bytes()
    folder = tmp_path / "new" / "folder"
    assert download(ID, folder) == download(ID, str(folder)) == folder / NAME
    assert server.starts == [0]
    assert held(folder) == {NAME: server.data}
    np.testing.assert_equal(open_episodes(folder).read(0), steps)


def test_a_broken_connection_resumes_for_as_long_as_bytes_arrive(server, tmp_path):
    server.faults = [{"after": 1000}] * 4
    download(ID, tmp_path)
    assert server.starts == [0, 1000, 2000, 3000, 4000]
    assert held(tmp_path) == {NAME: DATA}


def test_a_stopped_download_has_no_final_name_and_the_next_goes_on(server, tmp_path):
    stop_after(server, tmp_path, 1200)
    assert NAME not in held(tmp_path)
    download(ID, tmp_path)
    assert server.starts == [1200]
    assert held(tmp_path) == {NAME: DATA}


@pytest.mark.parametrize(
    ("data", "faults"),
    [(OTHER, []), (lzma.compress(b"short"), []), (DATA, [{"start": 0}]), (DATA, [{"start": 7}])],
    ids=["file changed", "file shrank", "ranges ignored", "wrong range"],
)
def test_bytes_that_do_not_follow_on_are_never_appended(server, tmp_path, data, faults):
    stop_after(server, tmp_path, 1200)
    server.data, server.faults = data, faults
    download(ID, tmp_path)
    assert held(tmp_path) == {NAME: data}


def test_force_replaces_a_copy_only_with_a_whole_one(server, tmp_path):
    download(ID, tmp_path)
    server.data = OTHER
    stop_after(server, tmp_path, 1200, force=True)
    assert held(tmp_path)[NAME] == DATA
    download(ID, tmp_path, force=True)
    assert server.starts == [0]
    assert held(tmp_path) == {NAME: OTHER}


@pytest.mark.parametrize(
    ("data", "fault"),
    [(b"<html>Sign in</html>", {}), *((DATA, {"length": False, "after": it}) for it in (0, 900))],
    ids=["a web page", "nothing", "cut with no length"],
)
def test_what_is_not_a_whole_archive_is_not_kept(server, tmp_path, data, fault):
    server.data, server.faults = data, [fault]
    with pytest.raises(UnreachableError, match="not give a whole xz archive"):
        download(ID, tmp_path)
    assert held(tmp_path) == {}


def test_retries_are_bounded_and_a_missing_file_gets_none(server, tmp_path):
    with pytest.raises(UnreachableError, match=r"elsewhere/100k/.*status 404"):
        download(ID, tmp_path, mirror=server.url + "elsewhere")
    assert (server.starts, held(tmp_path)) == ([0], {})
    server.faults = [{"start": 0, "after": 10}] * 9
    with pytest.raises(UnreachableError, match="closed after 10 of"):
        download(ID, tmp_path)
    assert len(server.starts) == 4


def test_mistakes_are_refused_before_any_request(server, tmp_path):
    with pytest.raises(UsageError, match=r"no dataset 'maze'.*starpilot.*level_40_S"):
        download("maze", tmp_path)
    with pytest.raises(UsageError, match="mirror"):
        download(ID, tmp_path, mirror=tmp_path.as_uri())
    with lock(tmp_path / f"{NAME}.part"), pytest.raises(UsageError, match="Another process"):
        download(ID, tmp_path)
    with pytest.raises(SeqLoaderError, match="cannot be written"):
        download(ID, tmp_path / f"{NAME}.part" / "below a file")
    assert server.starts == []
