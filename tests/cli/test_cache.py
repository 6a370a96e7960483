import pytest

from seqloader import BatchSeqLoader
from tests.cli.commands import run, run_json, snapshot
from tests.writers import atari, d4rl, robomimic
from tests.writers import minerl as minerl_writer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def packs(cache):
    return {path: path.stat().st_mtime_ns for path in cache.rglob("*.pack")}


@pytest.mark.parametrize(("writer", "processes"), [(minerl_writer, 2), (atari, 0), (d4rl, 0)])
def test_warm_fills_the_packs_that_a_default_loader_hits(tmp_path, cache, writer, processes):
    writer.write(tmp_path / "data", [70, 8, 50, 12])
    assert run_json("cache", "warm", tmp_path / "data", "--processes", processes)["cached"] == 4
    warmed = packs(cache)
    with BatchSeqLoader(2, tmp_path / "data", 10, epochs=1, workers=0) as loader:
        assert sum(batch.mask.sum() for batch in loader) == 140
        assert loader.stats().cache_hit_rate == 1
    assert run_json("cache", "warm", tmp_path / "data", "--processes", 0)["found"] == 4
    assert packs(cache) == warmed


def test_info_and_inspect_give_the_size_on_disk(minerl, cache):
    assert run_json("cache", "info")["sources"] == []
    assert not cache.exists()
    run("cache", "warm", minerl[0], "--processes", 0)
    size = sum(path.stat().st_size for path in packs(cache))
    [source] = run_json("cache", "info")["sources"]
    assert (source["folder"], source["packs"], source["bytes"]) == (str(minerl[0]), 7, size)
    assert str(minerl[0]) in run("cache", "info").stdout
    assert run_json("inspect", minerl[0], "--quick")["cache_bytes"] == pytest.approx(size, rel=0.05)


def test_warm_says_what_does_not_fit_and_evicts_none_of_its_own(tmp_path, cache):
    for task in "ab":
        minerl_writer.write(tmp_path / "data" / task, [60])
    small = "--cache-size", "200kB", "--processes", 1
    found = run_json("cache", "warm", tmp_path / "data", *small, status=1)
    assert (found["cached"], found["left_out"], len(packs(cache))) == (1, 1, 1)


def test_warm_tells_damage_from_want_of_room(tmp_path):
    minerl_writer.write(tmp_path / "data", [400, 9])
    [file] = (tmp_path / "data").glob("*400/recording.mp4")
    video = bytearray(file.read_bytes())
    end = video.index(b"moov") - 4
    video[end - 400 : end] = b"\xff" * 400
    file.write_bytes(video)
    found = run_json("cache", "warm", tmp_path / "data", "--processes", 0, status=1)
    assert (found["cached"], found["damaged"], found["left_out"]) == (1, 1, 0)


def test_data_that_is_read_in_place_is_not_copied(tmp_path, cache):
    robomimic.write(tmp_path / "data", [5, 6])
    assert "2 episodes read in place" in run("cache", "warm", tmp_path / "data").stdout
    assert not packs(cache)


def test_clear_touches_only_what_seqloader_wrote(minerl, cache):
    run("cache", "warm", minerl[0], "--processes", 0)
    size = sum(path.stat().st_size for path in packs(cache))
    shelf = next(iter(packs(cache))).parent
    (cache / "codebooks").mkdir()
    places = cache, cache / "packs", shelf, cache / "notes", cache / "codebooks"
    theirs = {place / name: b"mine" for place in places for name in ("a.pack", "b.note", "c.npz")}
    for path, data in theirs.items():
        path.write_bytes(data)
    assert run_json("cache", "clear")["freed_bytes"] == size
    assert {path: data for path, data in snapshot(cache).items() if data is not False} == theirs
