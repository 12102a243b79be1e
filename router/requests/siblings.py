"""The files beside new weights must say what the launch's did, since the router reads them only once."""

import hashlib
import os
import re
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from lockstep.proto.identity import contrast
from lockstep.proto.runtime.confinement import confined_files
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json, read_text
from lockstep.proto.sampling import RANGES
from lockstep.proto.settings import RouterSettings
from lockstep.proto.source import names, open_source
from lockstep.proto.source.gguf.model import GgufModel
from lockstep.proto.source.images import read_image_processor
from lockstep.proto.source.interface import Json, ModelSource
from lockstep.proto.source.task import Task
from lockstep.router.text.loading import ModelText, load_text, parse_tokenizer

_NAMES = (
    *(names.CONFIG, names.IMAGE_PROCESSOR_CONFIG, names.TOKENIZER, names.TEKKEN, names.TIKTOKEN),
    *(*names.OPTIONAL, *names.OLDER_TOKENIZER),
)
_SUFFIXES = {Path(name).suffix for name in _NAMES}
_REMEDY = "only weights can change while serving, so save them alone or with the launch's files, or restart"

Files = dict[str, Path]  # by their path inside a model's folder


class Siblings:
    def __init__(self, settings: RouterSettings, text: ModelText, task: Task) -> None:
        self._settings, self._text, self._task = settings, text, task
        self._generation = open_source(settings.model.path).generation_config() if settings.adapters.update_dir else {}
        self._processor = read_image_processor(settings.model) if settings.images else None
        self._accepted: dict[str, str] = {}  # a trainer saves the same files at every step

    def check(self, folder: Path) -> None:
        """Raises StartupError unless a launch on the folder would read and end texts as this one does. It blocks."""
        root = self._settings.adapters.update_dir
        confined_files(folder, [".gguf"], root)
        if isinstance(source := open_source(folder), GgufModel):  # whose header stands for all of those files
            self._compare(self._load_text(str(folder)), source, source.generation_config(), folder)
            return
        own = {path.name: path for path in confined_files(folder, _SUFFIXES, root) if path.name in _NAMES}
        if os.path.lexists(folder / names.NAMED_TEMPLATES):
            own |= _named_templates(confined_files(folder / names.NAMED_TEMPLATES, [".jinja"], root))
        if not own or (digests := _digests(own)) == self._accepted:
            return
        if not (launch := self._launch_files()):
            raise StartupError(
                f"{folder / min(own)} cannot be compared with {self._settings.model_name}, which has no such files; "
                "only weights can change while serving, so save them alone, or restart"
            )
        files = _borrowed(launch, own) | own
        self._compare(self._read(files, launch, folder), source, _json(files, names.GENERATION_CONFIG), folder)
        self._accepted = digests

    def _compare(self, text: ModelText, source: ModelSource, generation: Json, folder: Path) -> None:
        if differing := contrast(text.identity.parts(), self._text.identity.parts()):
            raise StartupError(f"the files in {folder} differ from the launch's ({differing}); {_REMEDY}")
        for name in ("do_sample", *RANGES):
            if generation.get(name) != self._generation.get(name):
                where = source.where("generation_config")
                raise StartupError(f"{where} differs from the launch's in {name}; {_REMEDY}")

    def _launch_files(self) -> Files:
        folder = Path(self._settings.model.path)
        named = {name: folder / name for name in _NAMES if (folder / name).exists()}
        return named | _named_templates(list((folder / names.NAMED_TEMPLATES).glob("*.jinja")))

    def _read(self, files: Files, launch: Files, folder: Path) -> ModelText:
        settings = self._settings
        if names.TOKENIZER in launch and _same_tokenizer(launch[names.TOKENIZER], files[names.TOKENIZER]):
            files[names.TOKENIZER] = launch[names.TOKENIZER]  # the identity follows even that file's spelling
        with tempfile.TemporaryDirectory() as links:
            Path(links, names.NAMED_TEMPLATES).mkdir()
            for name, path in files.items():
                Path(links, name).symlink_to(path.absolute())
            try:
                if settings.images and read_image_processor(replace(settings.model, path=links)) not in (
                    None,
                    self._processor,
                ):
                    raise StartupError(f"{folder} has another image processor than the launch's; {_REMEDY}")
                return self._load_text(links)
            except StartupError as error:
                raise StartupError(str(error).replace(links, str(folder))) from None

    def _load_text(self, path: str) -> ModelText:
        settings = self._settings
        text = load_text(
            path,
            settings.tokenizer_config_path,
            settings.helper_bytes,
            settings.model.config_overrides,
            settings.chat_template or self._task.chat_template,
        )
        with closing(text.templates):
            return text


def _named_templates(paths: list[Path]) -> Files:
    return {f"{names.NAMED_TEMPLATES}/{path.name}": path for path in paths}


def _borrowed(launch: Files, own: Files) -> Files:
    """A folder that could not be launched by itself has the launch's other files, but none that would hide its own."""
    if names.CONFIG in own and names.TOKENIZER in own:
        return {}
    hiding = set()
    if names.CONFIG in own and _eos_token_id(own) != _eos_token_id(launch):
        hiding.add(names.GENERATION_CONFIG)
    if any("chat_template" in _json(own, name) for name in (names.TOKENIZER_CONFIG, names.TEMPLATE_JSON)):
        hiding.update(name for name in launch if "chat_template" in name)
    return {name: path for name, path in launch.items() if name not in hiding}


def _json(files: Files, name: str) -> dict[str, Any]:
    return read_json(files[name]) if name in files else {}


def _eos_token_id(files: Files) -> object:
    config = _json(files, names.CONFIG)
    text = config.get("text_config")
    return (text | config if isinstance(text, dict) else config).get("eos_token_id")


def _same_tokenizer(one: Path, other: Path) -> bool:
    def canonical(path: Path) -> object:
        backend = parse_tokenizer(read_text(path), str(path))
        backend.no_padding()  # a trainer's last batch leaves these two behind
        backend.no_truncation()
        framed = backend.encode("a").ids  # all that its post-processor decides
        backend.post_processor = tokenizers.processors.Sequence([])
        spelling = re.sub(r'("(?:continuing_subword_prefix|end_of_word_suffix)":)""', r"\1null", backend.to_str())
        return framed, hashlib.sha256(spelling.encode()).digest()

    return one == other or canonical(one) == canonical(other)


def _digests(files: Files) -> dict[str, str]:
    try:
        return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    except OSError as error:
        raise StartupError(f"cannot read {error.filename}: {error.strerror}; check it and try again") from None
