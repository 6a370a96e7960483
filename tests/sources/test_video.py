"""Damage to an MP4 that FFmpeg passes over, and that would shift every frame."""

import errno
import os
import struct
from itertools import product

import av
import numpy as np
import pytest

from seqloader.errors import DataError, UnreachableError
from seqloader.sources import video
from seqloader.sources.video import Video
from tests.writers import minerl as writer

FRAMES = 40


@pytest.fixture
def path(tmp_path):
    pictures = writer.moving_pictures(FRAMES, np.random.default_rng(0), 16)
    writer.write_video(tmp_path / "a.mp4", pictures, faststart=True)
    return tmp_path / "a.mp4"


def packets(path):
    with av.open(path) as container:
        return [it for it in container.demux(video=0) if it.size]


def test_a_cut_between_two_packets_is_not_taken_for_the_end(path):
    for start in [it.pos for it in packets(path)][:-6:-1]:
        os.truncate(path, start)
        with pytest.raises(DataError, match="cut short"):
            Video(path)


def test_a_wrong_timestamp_never_puts_a_frame_at_another_step(path):
    frames, sound, refused = writer.decode(path), path.read_bytes(), 0
    table = sound.index(b"ctts") + 12
    entries = range(1, struct.unpack_from(">I", sound, table - 4)[0], 2)
    for entry, shift in product(entries, [100, 1300, 5000, 9100, -64000]):
        data, at = bytearray(sound), table + 8 * entry + 4
        struct.pack_into(">i", data, at, struct.unpack_from(">i", data, at)[0] + shift)
        path.write_bytes(data)
        for row in (9, 22, 34):
            try:
                assert np.array_equal(Video(path)[row : row + 1][0], frames[row])
            except DataError:
                refused += 1
    assert refused


@pytest.mark.parametrize(
    ("code", "kind"),
    [(errno.EPERM, DataError), (errno.ENOMEM, DataError), (errno.EIO, UnreachableError)],
)
def test_ffmpegs_codes_for_damage_are_not_taken_for_the_systems(path, monkeypatch, code, kind):
    monkeypatch.setattr(av, "open", lambda *_, **__: av.error.err_check(-code))
    with pytest.raises(kind, match=r"a\.mp4"):
        Video(path)


def test_a_frame_that_the_decoder_drops_fails_all_reads_that_decode_past_it(path, monkeypatch):
    decoded = video._decoded
    monkeypatch.setattr(
        video, "_decoded", lambda *given: (it for at, it in enumerate(decoded(*given)) if at != 2)
    )
    np.testing.assert_array_equal(Video(path)[:2], writer.decode(path)[:2])
    for rows in (slice(2, 3), slice(4, 6)):
        with pytest.raises(DataError, match="missing or corrupt"):
            Video(path)[rows]
