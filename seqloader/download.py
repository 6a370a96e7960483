"""Fetching a Gen-DGRL dataset by its id."""

import os
import re
import time
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from seqloader.cache.locks import lock
from seqloader.errors import SeqLoaderError, UnreachableError, UsageError
from seqloader.progress import log
from seqloader.sources.gen_dgrl.archives import ARCHIVE, GAMES
from seqloader.transfer import BrokenOffError, Transfer

__all__ = ["IDS", "download"]

_BASE_URL = "https://dl.fbaipublicfiles.com/DGRL/Procgen/Datasets/Compressed"
_CATEGORIES = {
    "1M_E": "1M/level_200/expert",
    "1M_S": "1M/level_200/suboptimal",
    "10M": "10M/level_200/expert",
    "25M": "25M/level_200/expert",
    "level_1_E": "100k/level_1/expert",
    "level_1_S": "100k/level_1/suboptimal",
    "level_40_E": "100k/level_40/expert",
    "level_40_S": "100k/level_40/suboptimal",
}
IDS = tuple(f"{game}-{category}" for category in _CATEGORIES for game in GAMES)

_XZ_HEAD, _XZ_TAIL = b"\xfd7zXZ\0", b"YZ"
_RETRY_DELAYS = (0.0, 1.0, 2.0, 4.0, 8.0)  # while no new bytes arrive
_MOST_REQUESTS = 200


def url_of(id: str, mirror: str | None = None) -> str:
    """A dataset's address: below `mirror`, else SEQLOADER_MIRROR, else its authors' host."""
    if id not in IDS:
        raise UsageError(
            f"There is no dataset {id!r}. An id is GAME-CATEGORY, with one of the games "
            f"{', '.join(GAMES)}, and one of the categories {', '.join(_CATEGORIES)}."
        )
    base = mirror or os.environ.get("SEQLOADER_MIRROR") or _BASE_URL
    if not re.fullmatch(r"https?://[!-.0-~][!-~]*", base):
        raise UsageError(f"The mirror {base!r} is not valid. Give an http:// or https:// URL.")
    game, category = id.split("-")
    return f"{base.rstrip('/')}/{_CATEGORIES[category]}/{game}{ARCHIVE}"


def download(
    id: str, folder: str | os.PathLike[str], force: bool = False, *, mirror: str | None = None
) -> Path:
    """Fetch `folder/ID.tar.xz` unless it is there, and return its path.

    A download that was stopped goes on from where it was. `force` fetches all of it anew; an
    earlier copy stays until the new one is whole.
    """
    url = url_of(id, mirror)
    target = Path(folder).expanduser() / f"{id}{ARCHIVE}"
    if target.is_file() and not force:
        return target
    try:
        if (file := lock(_beside(target, "part"))) is None:
            raise UsageError(f"Another process is downloading {target}. Wait until it is done.")
        with file:
            if force:
                file.truncate(0)
            transfer = Transfer(url, file, _beside(target, "version"))
            try:
                _complete(transfer, id)
            finally:
                if not transfer.size:
                    _beside(target, "part").unlink()
            _beside(target, "version").unlink(missing_ok=True)
            if not _is_xz(file):
                _beside(target, "part").unlink(missing_ok=True)
                raise UnreachableError(
                    f"{url} does not give a whole xz archive. Check the mirror and any proxy."
                )
            os.fsync(file.fileno())
            _beside(target, "part").replace(target)
    except OSError as error:
        raise SeqLoaderError(
            f"{target} cannot be written: {error.strerror}. "
            "Free some space or choose another folder; the download resumes from where it is."
        ) from error
    return target


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(f"{target.name}.{suffix}")


def _is_xz(file: BinaryIO) -> bool:
    """By its two ends. Its checksum is verified when it is first unpacked."""
    file.seek(0)
    if file.read(len(_XZ_HEAD)) != _XZ_HEAD:
        return False
    file.seek(-len(_XZ_TAIL), os.SEEK_END)
    return file.read() == _XZ_TAIL


def _complete(transfer: Transfer, label: str) -> None:
    delays, most = iter(_RETRY_DELAYS), transfer.size
    with tqdm(desc=label, unit="B", unit_scale=True, disable=None) as bar:
        for _ in range(_MOST_REQUESTS):
            try:
                return transfer.resume(bar)
            except BrokenOffError as error:
                cause = str(error)
            if transfer.size > most:
                delays, most = iter(_RETRY_DELAYS), transfer.size
            if (delay := next(delays, None)) is None:
                break
            log.warning("%s: %s; trying again", label, cause)
            time.sleep(delay)
    raise UnreachableError(
        f"{transfer.url} cannot be fetched: {cause}. Check the network or set SEQLOADER_MIRROR, "
        f"and download it again. The {transfer.size:,} bytes so far are kept."
    )
