"""The download's process: `CACHE MODEL_ID REVISION NEED`. It answers with the model's settings, or with Failed."""

import contextlib
import errno
import fcntl
import logging
import os
import shutil
import sys
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from lockstep.launcher.hub.cache import CONFIG, INDEX, TOKENIZER, Need, Repository, weight_files
from lockstep.proto.control import Channel, Failed
from lockstep.proto.runtime import logs
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.lifetime import die_with_launcher
from lockstep.proto.settings import ModelSettings

log = logging.getLogger("lockstep.launcher.hub.download")

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_LISTING_TIMEOUT_S = 30
_PROGRESS_INTERVAL_S = 3
_PARALLEL_FILES = 8


class Download:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._blobs = repository.folder / "blobs"
        self._info = HfApi().model_info(
            repository.model_id, revision=repository.revision, files_metadata=True, timeout=_LISTING_TIMEOUT_S
        )
        self._sha = str(self._info.sha)
        self._sizes = {file.rfilename: file.size or 0 for file in self._info.siblings or ()}

    def run(self, need: Need) -> ModelSettings:
        """Fetches in an order such that the files by which a cached model is judged whole come after the rest."""
        repository, names = self._repository, self._sizes
        if CONFIG not in names:
            what = (
                "is a LoRA adapter, which is not supported yet"
                if "adapter_config.json" in names
                else "has no config.json"
            )
            raise StartupError(f"{repository} {what}; choose a whole model in the transformers format")
        weights = weight_files(str(repository), names, lambda: self._fetch(INDEX)) if need is Need.WEIGHTS else []
        self._remove_abandoned_parts()
        self._fetch(CONFIG)
        if need is not Need.CONFIG:
            if TOKENIZER not in names:
                raise StartupError(
                    f"{repository} has no {TOKENIZER}; save the model to a folder with transformers, and serve that"
                )
            self._fetch_all([name for name in names if any(fnmatch(name, pattern) for pattern in _SMALL_FILES)])
            self._fetch(TOKENIZER)
        if missing := self._missing(weights):
            self._sizes |= {name: self._ask_size(name) for name in missing if not self._sizes[name]}
            self._check_space(missing)
            log.info(
                "Downloading %s of weights for %s to %s", _show(self._total(missing)), repository, repository.cache
            )
            self._fetch_all(missing)
        # Fetching less than a launch needs must not move the revision away from a commit that is whole.
        if need is Need.WEIGHTS or not repository.find(Need.WEIGHTS):
            repository.record(self._sha, self._info.pipeline_tag)
        return repository.model(self._sha, self._info.pipeline_tag)

    def _fetch(self, name: str) -> Path:
        return Path(
            hf_hub_download(self._repository.model_id, name, revision=self._sha, cache_dir=self._repository.cache)
        )

    def _ask_size(self, name: str) -> int:
        """Some mirrors list a model's files without their sizes."""
        return get_hf_file_metadata(hf_hub_url(self._repository.model_id, name, revision=self._sha)).size or 0

    def _fetch_all(self, names: list[str]) -> None:
        started, total = time.monotonic(), self._total(names)
        pool = ThreadPoolExecutor(_PARALLEL_FILES)
        pending = {pool.submit(self._fetch, name) for name in names}
        while pending:
            finished, pending = wait(pending, _PROGRESS_INTERVAL_S, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            if pending and total:
                done = min(total, total - self._total(self._missing(names)) + self._bytes_in_flight())
                rate = _show(done / (time.monotonic() - started))
                log.info("Downloaded %s of %s (%d%%), %s/s", _show(done), _show(total), 100 * done // total, rate)

    def _total(self, names: list[str]) -> int:
        return sum(self._sizes[name] for name in names)

    def _missing(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self._repository.snapshot(self._sha) / name).exists()]

    def _bytes_in_flight(self) -> int:
        """Measured on disk, so that it also counts a file that another launch is fetching while this one waits."""
        size = 0
        for part in self._blobs.glob("*.incomplete"):
            with contextlib.suppress(FileNotFoundError):
                size += part.stat().st_size
        return size

    def _remove_abandoned_parts(self) -> None:
        """A download that was killed leaves a uniquely named part behind, which nothing would ever resume."""
        for part in self._blobs.glob("*.*.incomplete"):
            lock = self._repository.cache / ".locks" / self._repository.folder.name / f"{part.name.split('.')[0]}.lock"
            with contextlib.suppress(OSError), lock.open("a") as held:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                part.unlink()

    def _check_space(self, names: list[str]) -> None:
        # In this order, what another launch fetches meanwhile is counted as room, never twice as need.
        free = shutil.disk_usage(self._repository.folder).free
        in_flight = self._bytes_in_flight()
        kept = {
            file.rfilename
            for file in self._info.siblings or ()
            if file.lfs and (self._blobs / file.lfs.sha256).exists()
        }
        needed = self._total([name for name in self._missing(names) if name not in kept]) - in_flight
        if needed > free:
            raise StartupError(
                f"{self._repository} needs {_show(needed)} more, but the disk of {self._repository.cache} has "
                f"{_show(free)} free; make room, or move the cache with --huggingface-hub-cache"
            )


def _show(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _explain(error: BaseException, repository: Repository) -> str:
    """The cause and the remedy. The client wraps some errors in others, so this looks through the whole chain."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    name, elsewhere = repository.model_id, "move the cache with --huggingface-hub-cache"
    for link in chain:
        if isinstance(link, StartupError):
            return str(link)
        if isinstance(link, errors.GatedRepoError):
            return f"{name} is gated; ask for access at {constants.ENDPOINT}/{name}, and set HF_TOKEN to your token"
        if isinstance(link, errors.RevisionNotFoundError):
            return f"{name} has no revision {repository.revision}; check --revision"
        if isinstance(link, errors.RepositoryNotFoundError):
            return (
                f"{name} is not a folder, and the hub has no such model; check the id, or set HF_TOKEN if it is private"
            )
        if isinstance(link, errors.HfHubHTTPError) and link.response.status_code in (401, 403, 404):
            return f"the hub refuses {name} with status {link.response.status_code}; check the id and HF_TOKEN"
        if getattr(link, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(link):
            return f"the disk of {repository.cache} is full; make room, or {elsewhere}"
        if isinstance(link, OSError) and link.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            return f"cannot write to the cache at {repository.cache}: {link.strerror}; {elsewhere}"
    detail = str(chain[-1]).strip().partition("\n")[0] or type(chain[-1]).__name__
    return (
        f"cannot download {repository} from {constants.ENDPOINT} ({detail}); "
        "check the network and launch again: finished files are kept"
    )


def main() -> int:
    die_with_launcher()
    channel = Channel.to_launcher()
    logs.configure(channel.receive(), "download")
    logging.getLogger("huggingface_hub").handlers.clear()  # it would repeat each record, and not as JSON
    cache, model_id, revision, need = sys.argv[1:]
    repository = Repository(Path(cache), model_id, revision)
    try:
        channel.send(Download(repository).run(Need[need]))
    except Exception as error:  # the client's errors, its HTTP library's and the disk's share no narrower base
        log.debug("The download failed", exc_info=True)
        channel.send(Failed(_explain(error, repository)))
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # after one file has failed, the threads that fetch the others are not waited for
