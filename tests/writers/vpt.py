"""VPT contractor data: `10.0/ALIAS-SESSION-DATE-TIME.mp4`, with a `.jsonl` and `-options.json`."""

import json
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np

Steps = dict[str, np.ndarray]

KEYS = {
    "ESC": "escape",
    "back": "s",
    "drop": "q",
    "forward": "w",
    "inventory": "e",
    "jump": "space",
    "left": "a",
    "right": "d",
    "sneak": "left.shift",
    "sprint": "left.control",
    "swapHands": "f",
    **{f"hotbar.{slot}": str(slot) for slot in range(1, 10)},
}
MOUSE = ("attack", "use", "pickItem")
HEIGHT, WIDTH = 36, 64


def write(folder: Path, lengths: Sequence[int], seed: int = 0) -> list[Steps]:
    """Each video has one frame more than its episode has steps."""
    rng = np.random.default_rng(seed)
    episodes = []
    for number, length in enumerate(lengths):
        held = {name: (rng.random(length) < 0.1).astype(np.int64) for name in (*KEYS, *MOUSE)}
        motion = rng.integers(-40, 41, (length, 2)) * (rng.random((length, 1)) < 0.5)
        lines = [
            line(
                keys=[key for name, key in KEYS.items() if held[name][t]],
                buttons=[button for button, name in enumerate(MOUSE) if held[name][t]],
                dy=float(motion[t, 0]),
                dx=float(motion[t, 1]),
            )
            for t in range(length)
        ]
        stem = Path(folder, "10.0", f"lovely-teal-otter-f153ac423f61-20220414-{number:06}")
        frames = segment(stem, lines, length + 1, rng)
        actions = {f"action/{name}": column for name, column in held.items()}
        camera = (motion * 0.15).astype(np.float32)
        episodes.append({"obs/pov": frames[:length], **actions, "action/camera": camera})
    return episodes


def line(keys=(), buttons=(), new=(), dy=0.0, dx=0.0, y=360.0, x=640.0, **rest):
    mouse = {"x": x, "y": y, "dx": dx, "dy": dy, "dwheel": 0.0}
    return {
        "mouse": mouse | {"buttons": list(buttons), "newButtons": list(new)},
        "keyboard": {"keys": [f"key.keyboard.{key}" for key in keys], "newKeys": [], "chars": ""},
        "isGuiOpen": False,
        "hotbar": 0,
        "yaw": 0.0,
        "pitch": 0.0,
        **rest,
    }


def segment(stem, lines, frames, rng):
    """Write one segment, and return its frames as a plain decode gives them."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.jsonl").write_text("".join(json.dumps(it) + "\n" for it in lines))
    Path(f"{stem}-options.json").write_text("{}")
    world = rng.integers(0, 256, (HEIGHT // 4, WIDTH // 4 + frames, 3), np.uint8)
    world = world.repeat(4, axis=0).repeat(4, axis=1)
    with av.open(f"{stem}.mp4", "w") as container:
        stream = container.add_stream("libx264", 20, {"preset": "veryfast", "g": "12"})
        codec = stream.codec_context
        codec.height, codec.width, codec.thread_count = HEIGHT, WIDTH, 1
        for t in range(frames):
            view = np.ascontiguousarray(world[:, 2 * t : 2 * t + WIDTH])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        container.mux(stream.encode())
    with av.open(f"{stem}.mp4") as container:
        decoded = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return np.stack(decoded).transpose(0, 3, 1, 2)
