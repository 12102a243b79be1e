"""The download's process: `CACHE MODEL_ID REVISION TAG SOURCE NEED SCRATCH`.

SOURCE is the revision or its cached commit. SCRATCH is a folder for a GGUF's headers, if the config is all the need.
It sends Working while files arrive, and then the model's settings or Failed.
"""

import errno
import glob
import json
import logging
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, model_info, snapshot_download
from huggingface_hub.utils import tqdm

from lockstep.launcher.hub.cache import Repository
from lockstep.launcher.hub.contents import Need, needed_files
from lockstep.launcher.hub.headers import fetch_header
from lockstep.proto.control import Channel, Failed, Working
from lockstep.proto.runtime import logs
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.lifetime import die_with_launcher
from lockstep.proto.settings import ModelSettings

log = logging.getLogger("lockstep.launcher.hub.download")

_LISTING_TIMEOUT_S = 10
_PROGRESS_INTERVAL_S = 3
_RETRY_WAITS_S = (1, 2, 4)


class _Meter(tqdm):
    """Takes the place of the client's progress bars. Two of them count bytes: received, and written."""

    most_bytes = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})
        self._counts_bytes, self._count = options.get("unit") == "B", 0

    def update(self, n: Any = 1) -> None:
        self._count += int(n or 0) * self._counts_bytes
        _Meter.most_bytes = max(_Meter.most_bytes, self._count)


def _download(repository: Repository, source: str, need: Need, scratch: Path, channel: Channel) -> ModelSettings:
    info = model_info(repository.model_id, revision=source, timeout=_LISTING_TIMEOUT_S)
    sha, names = str(info.sha), [file.rfilename for file in info.siblings or ()]

    def fetch(files: list[str], revision: str = sha, **options: Any) -> Any:
        options |= {"allow_patterns": list(map(glob.escape, files)), "tqdm_class": _Meter}
        return snapshot_download(repository.model_id, revision=revision, cache_dir=repository.cache, **options)

    parts = repository.gguf_parts(names, need)
    if parts and need is Need.CONFIG:
        for name in parts:
            fetch_header(repository.model_id, sha, name, scratch / repository.model_id)
            channel.send(Working())
        return replace(repository.model(sha, parts), path=str(scratch / repository.model_id / parts[0]))
    needed = parts or needed_files(str(repository), names, need, lambda name: Path(fetch([name]), name))
    if not parts:
        fetch(needed[:1])  # with it comes the client's own listing, which has no timeout but the launcher's
    repository.listing_path(sha).parent.mkdir(parents=True, exist_ok=True)
    repository.listing_path(sha).write_text(json.dumps({"files": names, "pipeline_tag": info.pipeline_tag}))
    total = sum(file.file_size or 0 for file in fetch(needed, dry_run=True) if file.will_download)
    if total > (free := shutil.disk_usage(repository.folder).free):
        raise StartupError(
            f"{repository} needs {_show(total)} more, but the disk of {repository.cache} has {_show(free)} free; "
            "make room (try `hf cache prune`), or move the cache with --huggingface-hub-cache"
        )
    fetching = ThreadPoolExecutor(1).submit(fetch, needed)
    while wait([fetching], _PROGRESS_INTERVAL_S).not_done:
        channel.send(Working())  # the client times out a transfer that stalls
        log.info("Downloaded %s of %s for %s", _show(_Meter.most_bytes), _show(total), repository)
    fetching.result()
    if source != sha:
        # Fetching by name points the name at the commit. It comes last, so an update cut short leaves the old one.
        fetch(needed[:1], source)
    return repository.model(sha, parts)


def _show(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _lasting_cause(error: BaseException, repository: Repository) -> str | None:
    """The cause and the remedy, or None where another try may succeed. The client wraps some errors in others."""
    name, elsewhere = repository.model_id, "move the cache with --huggingface-hub-cache"
    match error:
        case StartupError():
            return str(error)
        case errors.GatedRepoError():
            return f"{name} is gated; ask for access at {constants.ENDPOINT}/{name}, and set HF_TOKEN to your token"
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {repository.revision}; check --revision"
        case errors.RepositoryNotFoundError():
            return f"{name} is not a folder, and the hub has no such model; check the id, or set HF_TOKEN if private"
        case errors.HfHubHTTPError(response=response) if response.status_code in (401, 403, 404):
            return f"the hub refuses {name} with status {response.status_code}; check the id and HF_TOKEN"
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR | errno.EEXIST):
            return f"cannot write to the cache at {repository.cache}: {error.strerror}; {elsewhere}"
    if getattr(error, "errno", None) == errno.EDQUOT or "No space left on device" in str(error):
        return f"the disk of {repository.cache} is full; make room, or {elsewhere}"
    return _lasting_cause(error.__cause__, repository) if error.__cause__ else None


def main() -> int:
    die_with_launcher()
    channel = Channel.to_launcher()
    logs.configure(channel.receive(), "download")
    logging.getLogger("huggingface_hub").handlers.clear()  # it would repeat each record, and not as JSON
    cache, model_id, revision, tag, source, need, scratch = sys.argv[1:]
    repository = Repository(Path(cache), model_id, revision, tag or None)
    waits_s = [] if repository.find(Need[need]) else list(_RETRY_WAITS_S)  # a cached model is served without delay
    while True:
        try:
            channel.send(_download(repository, source, Need[need], Path(scratch), channel))
            return 0
        except Exception as error:  # the client's errors, its HTTP library's and the disk's share no narrower base
            log.debug("The download failed", exc_info=True)
            detail = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
            failure = f"cannot download {repository} from {constants.ENDPOINT} ({detail})"
            if (cause := _lasting_cause(error, repository)) or not waits_s:
                channel.send(Failed(cause or f"{failure}; check the network and try again: finished files are kept"))
                return 1
            log.warning("Trying again in %d s: %s", waits_s[0], failure)
            time.sleep(waits_s.pop(0))


if __name__ == "__main__":
    status = main()
    logs.flush()
    os._exit(status)  # after one file has failed, the threads that fetch the others are not waited for
