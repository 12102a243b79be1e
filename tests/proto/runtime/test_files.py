import pytest

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "f").write_bytes('{\r\n"é": "🦜"\r}'.encode(encoding))
    assert read_text(tmp_path / "f") == '{\n"é": "🦜"\n}' and read_json(tmp_path / "f") == {"é": "🦜"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"caf\xe9": 1}', "save it as UTF-8"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "links to .*, which is missing"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, data, message):
    (tmp_path / "config.json").symlink_to(tmp_path / "blob")
    if data is not None:
        (tmp_path / "blob").write_bytes(data)
    with pytest.raises(StartupError, match=f"config.json.*{message}"):
        read_json(tmp_path / "config.json")
