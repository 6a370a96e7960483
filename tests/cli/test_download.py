"""Every request here goes to a server of the tests' own, on the loopback address."""

from tests.cli.commands import run, run_json
from tests.test_download import DATA, ID, NAME, OTHER, held, server

__all__ = ["server"]


def test_an_archive_is_fetched_once_unless_forced(server, tmp_path):
    assert run("download", ID, "--to", tmp_path).stdout == f"{tmp_path / NAME}\n"
    server.data = OTHER
    assert run_json("download", ID, "--to", tmp_path) == {ID: str(tmp_path / NAME)}
    assert held(tmp_path) == {NAME: DATA}
    run("download", ID, "--to", tmp_path, "--force")
    assert held(tmp_path) == {NAME: OTHER}


def test_a_download_that_fails_resumes(server, tmp_path):
    server.faults = [{"after": 700}] + [{"status": 503}] * 2
    assert "700 bytes so far" in run("download", ID, "--to", tmp_path, status=1).stderr
    run("download", ID, "--to", tmp_path)
    assert (server.starts[-1], held(tmp_path)) == (700, {NAME: DATA})


def test_a_list_or_a_wrong_id_fetches_nothing(server, tmp_path):
    assert len(run("download", "--list").stdout.split()) == 128
    assert run_json("download", "--list")[ID].startswith(server.url)
    assert "'pong'" in run("download", ID, "pong", "--to", tmp_path, status=2).stderr
    assert server.starts == []
