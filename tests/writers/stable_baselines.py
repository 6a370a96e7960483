"""An expert recording as Stable Baselines' `generate_expert_traj` saves it."""

import numpy as np
from PIL import Image


def record(lengths, seed=0):
    """The dict of a recording with vector observations and discrete actions."""
    random = np.random.default_rng(seed)
    rows, starts = sum(lengths), np.cumsum([0, *lengths[:-1]])
    rewards = random.normal(size=rows)
    return {
        "actions": random.integers(0, 3, (rows, 1)),
        "obs": random.normal(size=(rows, 4)).astype(np.float32),
        "rewards": rewards,
        "episode_returns": np.add.reduceat(rewards, starts),
        "episode_starts": np.isin(np.arange(rows), starts),
    }


def episodes_of(arrays, **observations):
    columns = {f"obs/{name}": it for name, it in observations.items()}
    columns |= {"action": arrays["actions"][:, 0], "reward": arrays["rewards"]}
    starts = np.flatnonzero(arrays["episode_starts"])
    return [
        {name: column[start:stop] for name, column in columns.items()}
        for start, stop in zip(starts, [*starts[1:], None], strict=True)
    ]


def write(folder, lengths, seed=0, *, save=np.savez):
    arrays = record(lengths, seed)
    folder.mkdir(parents=True, exist_ok=True)
    save(folder / "expert.npz", **arrays)
    return episodes_of(arrays, vector=arrays["obs"])


def write_images(
    folder, lengths, seed=0, *, channels=3, recorded="runs/recorded_images", save=np.savez
):
    """The images lie in `folder/recorded_images`, and the archive says they are in `recorded`."""
    arrays = record(lengths, seed)
    images = np.random.default_rng(seed).integers(0, 256, (sum(lengths), 6, 8, channels), np.uint8)
    (folder / "recorded_images").mkdir(parents=True, exist_ok=True)
    for row, image in enumerate(images):
        save_image(folder / "recorded_images" / f"{row}.png", image)
    arrays["obs"] = np.array([f"{recorded}/{row}.png" for row in range(len(images))])
    save(folder / "expert.npz", **arrays)
    return episodes_of(arrays, screen=images.transpose(0, 3, 1, 2))


def save_image(path, image):
    """The recorder hands four channels to OpenCV unswapped, which takes them for BGRA."""
    stored = {1: image[..., 0], 3: image}.get(image.shape[2])
    Image.fromarray(image[..., [2, 1, 0, 3]] if stored is None else stored).save(path)
