"""An expert's games, written as MineRL VectorObf episodes."""

import json
import tempfile
from pathlib import Path

import numpy as np

from seqloader.demo.game import SIZE, Doors
from seqloader.errors import UsageError
from seqloader.fields import Array
from seqloader.progress import progress
from seqloader.sources.minerl import ARRAYS, METADATA, VIDEO

TASK = "MineRLDoorsVectorObf-v0"
CHUNK = 10
FAR = range(3 * CHUNK, 5 * CHUNK + 1)
"""The delays that are reported on: the lamp was three to five chunks before the doors."""

_NEAR = range(1, CHUNK)
_ROUNDS = 12
_EPISODES = [f"v3_expert-{number}" for number in range(64)]
_STAGING = ".seqloader-demo-"
_FPS = 20


def write_data(folder: Path) -> None:
    """Write the demo's dataset into an empty or new folder, unless it is there already."""
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not _holds_the_data(folder):
            _write(folder)
    except OSError as error:
        raise UsageError(
            f"The demo's data cannot be written to {folder}: {error.strerror}. Name another folder."
        ) from error


def _holds_the_data(folder: Path) -> bool:
    """Refuse a folder that has anything else."""
    found = {
        path.relative_to(folder).as_posix()
        for pattern in ("*", f"{TASK}/*", f"{TASK}/*/*")
        for path in folder.glob(pattern)
        if not path.name.startswith((_STAGING, ".DS_Store", "lost+found"))
    }
    episodes = [f"{TASK}/{name}" for name in _EPISODES]
    files = [f"{episode}/{name}" for episode in episodes for name in (VIDEO, ARRAYS, METADATA)]
    ours = {TASK, *episodes, *files}
    if foreign := found - ours:
        raise UsageError(
            f"{folder} holds {min(foreign)}, which is not the demo's. Name an empty or new folder."
        )
    if found and (missing := ours - found):
        raise UsageError(f"{folder} lacks the demo's {min(missing)}. Remove {folder / TASK}.")
    return bool(found)


def _write(folder: Path) -> None:
    """The task appears whole or not at all, also to a worker that serves the folder."""
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
        for seed, name in progress(enumerate(_EPISODES), "recording", len(_EPISODES)):
            _record(Path(staging, TASK, name), np.random.RandomState(seed))
        try:
            Path(staging, TASK).rename(folder / TASK)
        except OSError:
            if not _holds_the_data(folder):  # else another process was first
                raise


def _record(folder: Path, rng: np.random.RandomState) -> None:
    # Gradients stop at a chunk's edge, so only a delay within one chunk teaches the network to
    # store the lamp. It keeps the lamp through a long one only if its state is carried.
    game = Doors([rng.choice(FAR if rng.rand() < 0.4 else _NEAR) for _ in range(_ROUNDS)], rng)
    seen, actions, rewards, ages = [game.observe()], [], [], []
    while not game.done:
        ages.append(game.cue_age)
        actions.append(game.expert())
        rewards.append(game.step(actions[-1]))
        seen.append(game.observe())
    lead_in = [np.full((SIZE, SIZE, 3), 4 * it, np.uint8) for it in range(rng.randint(26, 40))]
    frames = lead_in + [it["pov"] for it in seen]
    arrays = {
        "reward": np.array(rewards, np.float32),
        "observation$vector": np.stack([it["vector"] for it in seen]),
        "action$vector": np.stack([it["vector"] for it in actions]),
        "monitor$cue_age": np.array(ages),
    }
    metadata = {
        "success": True,
        "stream_name": folder.name,
        "duration_steps": len(rewards),
        "duration_ms": len(rewards) * 1000 // _FPS,
        "total_reward": sum(rewards),
        "true_video_frame_count": len(frames),
    }
    folder.mkdir(parents=True)
    _encode(folder / VIDEO, frames)
    np.savez_compressed(folder / ARRAYS, **arrays)  # type: ignore[arg-type]
    (folder / METADATA).write_text(json.dumps(metadata))


def _encode(path: Path, frames: list[Array]) -> None:
    import av

    options = {"crf": "18", "g": "200", "bf": "2", "threads": "1", "preset": "veryfast"}
    with av.open(f"file:{path}", "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=_FPS, options=options)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width = codec.height = SIZE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
