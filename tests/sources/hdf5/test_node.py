"""Links, external storage and virtual datasets are read, but only inside the root."""

import h5py
import pytest
from numpy.testing import assert_array_equal

from seqloader import SeqLoaderError, open_episodes
from seqloader.sources import access
from tests.sources.hdf5.files import flat, save

SEEN = flat()["observations"]


def external_link(file, folder, target):
    save(folder / target, {"x": SEEN})
    file["observations"] = h5py.ExternalLink(target, "/x")


def soft_link_through_an_external_one(file, folder, target):
    save(folder / target, {"x": SEEN})
    file["other"] = h5py.ExternalLink(target, "/")
    file["observations"] = h5py.SoftLink("/other/x")


def external_storage(file, folder, target):
    (folder / target).write_bytes(SEEN.tobytes())
    file.create_dataset("observations", SEEN.shape, SEEN.dtype, external=[(target, 0, SEEN.nbytes)])


def virtual(file, folder, target, source=None):
    save(folder / target, {"x": SEEN})
    layout = h5py.VirtualLayout(SEEN.shape, SEEN.dtype)
    layout[:] = h5py.VirtualSource(source or target, "x", SEEN.shape)
    file.create_virtual_dataset("observations", layout)


def virtual_through_an_external_link(file, folder, target):
    virtual(file, folder, target, "middle.bin")
    save(folder / "middle.bin", {"x": h5py.ExternalLink(target, "/x")})


WAYS = pytest.mark.parametrize(
    "way",
    [
        external_link,
        soft_link_through_an_external_one,
        external_storage,
        virtual,
        virtual_through_an_external_link,
    ],
)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return (tmp_path / "root").resolve()


def linked(root, way, target):
    with h5py.File(save(root / "a.h5", flat(observations=None)), "a") as file:
        way(file, root, target)
    return root / "a.h5"


@WAYS
def test_data_in_another_file_inside_the_root_is_read(root, way, monkeypatch):
    monkeypatch.setattr(access, "_root", root)
    assert_array_equal(open_episodes(linked(root, way, "b.bin")).read(0)["obs/vector"], SEEN)


@WAYS
@pytest.mark.parametrize("absolute", [False, True])
def test_data_outside_the_root_is_refused(root, way, absolute, monkeypatch):
    path = linked(root, way, str(root.parent / "b.bin") if absolute else "../b.bin")
    indexed = open_episodes(path, cache=None)
    assert_array_equal(indexed.read(0)["obs/vector"], SEEN)
    monkeypatch.setattr(access, "_root", root)
    for attempt in (lambda: open_episodes(path, cache=None), lambda: indexed.read(0)):
        with pytest.raises(SeqLoaderError, match=r"b\.bin leads outside"):
            attempt()


@WAYS
def test_a_missing_target_is_damage_and_never_zeros(root, way):
    path = linked(root, way, "b.bin")
    (root / "b.bin").unlink()
    with pytest.raises(SeqLoaderError, match=r"b\.bin.* missing"):
        open_episodes(path)


@pytest.mark.parametrize(
    "loop", [{"observations": h5py.SoftLink("/observations")}, {"infos/all": h5py.SoftLink("/")}]
)
def test_a_loop_of_links_ends_in_an_error(root, loop):
    with pytest.raises(SeqLoaderError, match=r"a\.h5: .*32 (links|levels)"):
        open_episodes(save(root / "a.h5", flat(**loop)))


def test_a_file_that_the_user_has_open_is_read(root):
    with h5py.File(save(root / "a.h5", flat(), compression="gzip")) as file:
        assert_array_equal(open_episodes(root).read(0)["obs/vector"], file["observations"])
