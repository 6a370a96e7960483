"""The manifest's worker and probes, run as processes, with Secrets laid out as the kubelet does."""

import urllib.request

import yaml

from seqloader import open_episodes
from seqloader.transport import keys
from seqloader_worker import service
from tests.deploy.containers import DOCKER, OWN_PREFIX, Container, Image, listening_on
from tests.deploy.waiting import PATIENCE, free_port, wait_for
from tests.writers import minerl

OBJECTS = {it["kind"]: it for it in yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())}
WORKER, TRAINER = (OBJECTS[kind]["spec"]["template"] for kind in ("Deployment", "Job"))


def lay_out_secret(source, secret, folder):
    """`--from-file=DIR` takes a folder's plain files. Each appears as a link through `..data`."""
    flat = [{"key": it.name, "path": it.name} for it in source.iterdir() if it.is_file()]
    (folder / "..version").mkdir(parents=True)
    (folder / "..data").symlink_to("..version")
    for item in secret.get("items", flat):
        (folder / "..version" / item["path"]).write_bytes((source / item["key"]).read_bytes())
        (folder / item["path"]).symlink_to(f"..data/{item['path']}")


def mount_secrets(pod, made, root):
    sources = {"seqloader-keys": made, "seqloader-clients": made / "clients"}
    secrets = {it["name"]: it["secret"] for it in pod["spec"]["volumes"] if "secret" in it}
    for name, secret in secrets.items():
        lay_out_secret(sources[secret["secretName"]], secret, root / "volumes" / name)
    for mount in pod["spec"]["containers"][0]["volumeMounts"]:
        if mount["name"] in secrets:
            target = root / mount["mountPath"][1:]
            target.parent.mkdir(exist_ok=True)
            target.symlink_to(root / "volumes" / mount["name"] / mount.get("subPath", ""))


def test_the_worker_passes_its_probes_and_admits_the_trainers_keys(tmp_path):
    keys.generate(tmp_path / "made")
    mount_secrets(WORKER, tmp_path / "made", tmp_path / "worker")
    mount_secrets(TRAINER, tmp_path / "made", tmp_path / "trainer")
    minerl.write(tmp_path / "worker" / "data", [5, 9])
    (spec,), port, metrics = WORKER["spec"]["containers"], free_port(), f"127.0.0.1:{free_port()}"
    ports = {it["name"]: it["containerPort"] for it in spec["ports"]}
    liveness = spec["livenessProbe"]["httpGet"]
    places = {**listening_on(port), f"0.0.0.0:{ports[liveness['port']]}": metrics}
    pod = Container(Image(DOCKER / "worker.Dockerfile"), OWN_PREFIX, tmp_path / "worker", places)

    def ready():
        assert process.poll() is None, pod.log
        return pod.run(spec["readinessProbe"]["exec"]["command"]).returncode == 0

    with pod.start([*spec["command"], "--processes", "1"]) as process:
        try:
            wait_for(ready, "the readiness probe")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{metrics}{liveness['path']}", timeout=PATIENCE) as page:
                assert b"seqloader_processes 1" in page.read()
            own = tmp_path / "trainer" / "keys"
            episodes = open_episodes(".", workers=[f"127.0.0.1:{port}"], keys=own)
            assert [episode.length for episode in episodes] == [5, 9]
            assert not (own / "worker.secret").exists()
        finally:
            process.terminate()
    assert process.returncode == 0, pod.log


def test_the_trainer_names_a_headless_service_that_selects_the_workers():
    name, spec = OBJECTS["Service"]["metadata"]["name"], OBJECTS["Service"]["spec"]
    assert spec["clusterIP"] == "None"
    assert spec["selector"] == WORKER["metadata"]["labels"]
    port = Image(DOCKER / "worker.Dockerfile").environment["SEQLOADER_WORKER_BIND"].split(":")[1]
    assert f"{name}:{port}" in TRAINER["spec"]["containers"][0]["command"]


def test_workers_are_given_longer_to_stop_than_they_drain():
    compose = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["worker"]
    assert int(compose["stop_grace_period"].removesuffix("s")) > 2 * service._DRAIN_SECONDS
    assert WORKER["spec"]["terminationGracePeriodSeconds"] > 2 * service._DRAIN_SECONDS
