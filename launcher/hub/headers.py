"""A GGUF on the hub, as much of it as a plan reads: sparse files of the right size, with nothing but their headers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.header import parse_header

_ROPE_TENSORS = "rope_"  # they are part of the config
_PIECE_BYTES = 1 << 16


class _Copying:
    """A response as a stream. What is read of it is written to a file."""

    def __init__(self, pieces: Iterator[bytes], copy: BinaryIO) -> None:
        self._pieces, self._copy = pieces, copy

    def read(self, count: int) -> bytes:
        self._copy.write(piece := next(self._pieces, b""))
        return piece


def fetch_header(repository: str, sha: str, name: str, folder: Path) -> None:
    url, where = hf_hub_url(repository, name, revision=sha), f"{repository}/{name}"
    size = get_hf_file_metadata(url).size or 0
    if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
        raise StartupError(f"{where} is not a name inside the repository; choose another model")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        with _transfer(url, 0) as pieces:
            header = parse_header(_Copying(pieces, copy), size, where)
        for tensor in header.tensors.values():
            if tensor.name.startswith(_ROPE_TENSORS) and tensor.num_bytes <= _PIECE_BYTES:
                with _transfer(url, tensor.offset) as pieces:
                    copy.seek(tensor.offset)
                    copy.write(next(pieces))
        copy.truncate(size)


@contextmanager
def _transfer(url: str, start: int) -> Iterator[Iterator[bytes]]:
    """Leaving it ends the transfer."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        hf_raise_for_status(response)
        if start and response.status_code != 206:
            raise StartupError(f"{constants.ENDPOINT} serves no part of a file; run download-weights first")
        yield response.iter_bytes(_PIECE_BYTES)
