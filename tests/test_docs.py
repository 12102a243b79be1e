"""The README's examples run, and the manual's links and file names lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import TIMEOUT_S, Server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def readme_commands(program):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True)) and words[0] == program]


def run(words, server):
    words = [word.replace("localhost:3000", server.url.removeprefix("http://")) for word in words]
    return subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_S, check=True).stdout


def test_the_readmes_requests_are_answered(real):
    generated, chat = (json.loads(run(words, real)) for words in readme_commands("curl"))
    assert "Paris" in generated["generated_text"]
    assert chat["choices"][0]["message"]["content"]


def test_the_readmes_lockstep_commands_pass(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [(_, line, _, name)] = readme_commands("echo")
    Path(name).write_text(line)
    lockstep = str(Path(sys.executable).with_name("lockstep"))
    checked, _, verified = (run([lockstep, *words[1:]], tiny) for words in readme_commands(".venv/bin/lockstep"))
    assert "SAME" in checked and "SAME" in verified


def test_the_readmes_make_targets_exist():
    targets = [target for _, target in readme_commands("make")]
    assert targets == ["run", "test"]
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_file_names_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"(?<!!\[)\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"`((?:proto|kernels|shard|router|launcher|tests|benchmarks|deploy)/[\w./-]*)`", text):
        assert (ROOT / path).exists(), path


def test_the_training_loop_runs(tiny_model, tmp_path):
    [loop] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adapters.md").read_text(), re.DOTALL)
    (tmp_path / "steps").mkdir()
    with Server(tiny_model, "--update-dir", "steps", cwd=tmp_path) as server:
        loop = re.sub(r"MODEL, URL, STEPS = .*", f"MODEL, URL, STEPS = {str(tiny_model)!r}, {server.url!r}, 3", loop)
        printed = subprocess.check_output([sys.executable, "-c", loop], cwd=tmp_path, text=True, timeout=TIMEOUT_S)
    assert len(set(re.findall(r"fp_\w+", printed))) == 3
