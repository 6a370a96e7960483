"""The Slurm script, with stand-ins for srun and scontrol that put each node on loopback."""

import json
import os
import subprocess
import sys

import psutil

from tests.deploy.containers import DOCKER, OWN_PREFIX, path_with
from tests.deploy.waiting import PATIENCE, free_port, running, wait_for
from tests.writers import minerl

NODES = ["127.0.0.1", "127.0.0.2"]
SCONTROL = """#!/bin/bash
[[ "$1 $2" == "show hostnames" ]] && tr , '\\n' <<<"$3"
"""
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
trap 'kill $(jobs -p); wait' TERM
for node in ${SLURM_JOB_NODELIST_HET_GROUP_1//,/ }; do
    "${@/#0.0.0.0:/$node:}" &
done
wait
"""
TRAINER = """
import json, os, sys, psutil
from seqloader import open_episodes

workers, keys = os.environ["SEQLOADER_WORKERS"], os.environ["SEQLOADER_KEYS"]
lengths = {
    address: [it.length for it in open_episodes("task", workers=address, keys=keys)]
    for address in workers.split(",")
}
job = [it.pid for it in psutil.Process().parent().children(recursive=True)]
print(json.dumps({"lengths": lengths, "job": job}), flush=True)
sys.stdin.read()
sys.exit(7)
"""


def test_the_command_reaches_each_worker_and_the_job_ends_with_it(tmp_path):
    minerl.write(tmp_path / "the data" / "task", [5, 9])
    (tools := tmp_path / "tools").mkdir()
    (submitted := tmp_path / "submitted from").mkdir()
    for name, script in {"scontrol": SCONTROL, "srun": SRUN}.items():
        (tools / name).write_text(script)
        (tools / name).chmod(0o755)
    port = free_port()
    environment = {
        **os.environ,
        "PATH": f"{tools}:{path_with(OWN_PREFIX)}",
        "SLURM_JOB_ID": str(port + 1_000_000),
        "SLURM_JOB_NODELIST_HET_GROUP_1": ",".join(NODES),
        "SLURM_CPUS_PER_TASK_HET_GROUP_1": "1",
    }
    command = [DOCKER / "slurm.sh", tmp_path / "the data", sys.executable, "-c", TRAINER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=submitted, env=environment, **pipes) as job:
        report = json.loads(job.stdout.readline())
        processes = [psutil.Process(pid) for pid in report["job"]]
        job.stdin.close()
        assert job.wait(PATIENCE) == 7
    assert report["lengths"] == {f"{node}:{port}": [5, 9] for node in NODES}
    assert list(submitted.iterdir()) == []
    wait_for(lambda: not any(map(running, processes)), "the workers to end")


def test_it_says_how_it_is_used():
    result = subprocess.run([DOCKER / "slurm.sh", "data"], capture_output=True, text=True)
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")
