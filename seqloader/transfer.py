"""One HTTP request for whatever a partial file lacks."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, BinaryIO
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tqdm import tqdm

from seqloader import limits
from seqloader.errors import UnreachableError
from seqloader.version import __version__

_READ_BYTES = limits.MIB
_SILENT_SECONDS = 30.0
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_RANGE = re.compile(r"bytes ([0-9]{1,18})-[0-9]+/([0-9]{1,18})")


class BrokenOffError(Exception):
    """The transfer stopped for a reason that may pass."""


@dataclass(frozen=True)
class Transfer:
    """`version` notes which remote file the bytes in `file` are of, so that two never mix."""

    url: str
    file: BinaryIO
    version: Path

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def resume(self, bar: "tqdm[Any]") -> None:
        """Complete the file. An `OSError` is the disk's; the network's is a `BrokenOffError`."""
        with self._request() as response:
            total = self._start(response)
            bar.total, bar.n, bar.initial = total, self.size, self.size
            self.file.seek(0, os.SEEK_END)
            while True:
                with _network():
                    data = memoryview(response.read1(_READ_BYTES))
                if not data:
                    break
                if self.size + len(data) > min(
                    total or limits.UNPACKED_BYTES, limits.UNPACKED_BYTES
                ):
                    raise self._start_over("the server sends more than it may")
                bar.update(len(data))
                while data:
                    data = data[self.file.write(data) :]
        if total is not None and self.size < total:
            raise BrokenOffError(f"the connection closed after {self.size:,} of {total:,} bytes")

    def _request(self) -> HTTPResponse:
        headers = {"User-Agent": f"seqloader/{__version__}"}
        if self.size:
            headers["Range"] = f"bytes={self.size}-"
        with _network():
            try:
                response: HTTPResponse = urlopen(
                    Request(self.url, headers=headers), timeout=_SILENT_SECONDS
                )
            except HTTPError as error:
                error.close()
                raise self._refusal(error) from error
        return response

    def _refusal(self, error: HTTPError) -> Exception:
        answer = f"the server answers with the status {error.code}"
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return self._start_over(answer)
        if error.code in _PASSING_STATUSES:
            return BrokenOffError(answer)
        return UnreachableError(
            f"{self.url} cannot be fetched: {answer}. Set SEQLOADER_MIRROR to a host that has it."
        )

    def _start(self, response: HTTPResponse) -> int | None:
        """Make the file end where the response begins. Give its whole size, if that is told."""
        tags = [response.headers.get(name) for name in ("ETag", "Last-Modified")]
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            self.file.truncate(0)
            self.version.write_bytes(ascii((response.length, tags)).encode())
            return response.length
        match = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not match or int(match[1]) != self.size:
            raise self._start_over("the server sends another range than was asked for")
        noted = self.version.read_bytes() if self.version.exists() else None
        if noted != ascii((int(match[2]), tags)).encode():
            raise self._start_over("the file on the server has changed")
        return int(match[2])

    def _start_over(self, cause: str) -> BrokenOffError:
        self.file.truncate(0)
        return BrokenOffError(cause)


@contextmanager
def _network() -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException, ValueError) as error:
        raise BrokenOffError(getattr(error, "reason", None) or repr(error)) from error
