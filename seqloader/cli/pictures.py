"""Frames of any depth and type as small RGB pictures."""

import base64

import cv2
import numpy as np

from seqloader.fields import Array


def thumbnail(frame: Array, longest: int) -> Array:
    """(C, H, W) as (h, w, 3) uint8. Of stacked frames it shows the newest."""
    channels = frame[-3:] if len(frame) % 3 == 0 else frame[:3] if len(frame) == 2 else frame[-1:]
    picture = np.moveaxis(channels if len(channels) == 3 else channels[[0, 0, 0]], 0, -1)
    if picture.dtype != np.uint8:
        picture = np.nan_to_num(picture.astype(np.float64), posinf=0, neginf=0)
        low, high = picture.min(), picture.max()
        if low < 0 or high > 255 or (picture != picture.round()).any():
            picture = (picture - low) / (high - low or 1) * 255
    picture = np.ascontiguousarray(picture, np.uint8)
    if (scale := longest / max(picture.shape[:2])) >= 1:
        return picture
    return resized(picture, *(max(1, round(side * scale)) for side in picture.shape[:2]))


def resized(picture: Array, height: int, width: int) -> Array:
    """Enlarged pixels stay sharp, so that they show what the model gets."""
    method = cv2.INTER_AREA if height < len(picture) else cv2.INTER_NEAREST
    return np.asarray(cv2.resize(picture, (width, height), interpolation=method))


def data_uri(picture: Array) -> str:
    _, data = cv2.imencode(".png", np.ascontiguousarray(picture[..., ::-1]))
    return f"data:image/png;base64,{base64.b64encode(data.tobytes()).decode()}"
