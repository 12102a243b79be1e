"""`lockstep run`: files as people save them, servers in trouble, interruptions, and memory."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from lockstep.launcher.clients.batch import commands, sender
from tests.launcher.clients.batch.files import answers, read, request, write
from tests.launcher.helpers import LIGHT, assert_all_end, command, the_error
from tests.launcher.helpers import run as execute
from tests.support.server import TIMEOUT_S, wait_until


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


@pytest.fixture
def run_on(run, files):
    return lambda url, *flags: run(commands.run, files[0], "--output", files[1], "--url", url, *flags)


def texts(path):
    return [result["response"]["body"]["choices"][0]["text"] for result in read(path)]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n"), ("utf-8", "\n\n \t\n")]
)
def test_a_file_as_editors_save_it(run_on, files, scripted, encoding, newline):
    prompts = ["café 🦜", "one\u2028line\x85", "last"]
    lines = [json.dumps(request(prompt, prompt), ensure_ascii=False) for prompt in prompts]
    files[0].write_bytes(newline.join(["", *lines]).encode(encoding))
    assert run_on(scripted.url).exit_code == 0
    assert texts(files[1]) == [result["custom_id"] for result in read(files[1])] == prompts


def test_large_requests_are_sent_a_few_at_a_time(run_on, files, scripted, monkeypatch):
    monkeypatch.setattr(sender, "_MAX_SENT_CHARS", 4 * 10_000)
    write(files[0], [request(index, "x" * 10_000) for index in range(12)])
    open_calls = []
    monkeypatch.setattr(sender.Sender, "call", _counted(sender.Sender.call, open_calls))
    assert run_on(scripted.url).exit_code == 0
    assert max(open_calls) == 4


def _counted(call, counts):
    running = set()

    async def counted(self, url, body):
        running.add(id(body))
        counts.append(len(running))
        try:
            return await call(self, url, body)
        finally:
            running.remove(id(body))

    return counted


def test_a_bad_line_gets_its_number_and_cause_and_the_rest_go_on(run_on, files, tiny):
    def line(**changes):
        return json.dumps(request("x") | changes).encode()

    bad = [
        (b'{"custom_id": "cut', "not valid JSON at column"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"custom_id": "caf\xe9"}', "column 19 is not UTF-8"),
        (line(body={"prompt": "\ud800"}), "not valid JSON"),
        (b'{"a": ' * 400 + b"1" + b"}" * 400, "nested too deeply"),
        (line(custom_id=None), "`custom_id` must be"),
        (line(method="GET"), "`method` must be POST"),
        (line(url="/v1/moderations"), "`url` must be"),
        (line(url=["/v1/completions"]), "`url` must be"),
        (line(body="Hello"), "`body` must be"),
        (line(body={"prompt": "a", "n": "two"}), "`n`"),
        (line(body={"prompt": "a", "n": 10**6}), "`n`"),
        (line(body={"prompt": "a", "seed": [1]}), "`seed`"),
        (line(body={"prompt": "a " * 3000}), "tokens"),
        (line(body={"prompt": "a" * 3_000_000}), "--payload-limit"),
    ]
    streamed = line(body={"prompt": "a", "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}})
    files[0].write_bytes(b"\n".join([line(), b"", *(text for text, _ in bad), b"\xef\xbb\xbf" + streamed]))
    for _ in range(2):  # the second run finds all of it done
        result = run_on(tiny.url)
        assert result.exit_code == 1 and f"2 of {len(bad) + 2} requests are answered" in result.output
    first, *errors, last = read(files[1])
    assert first["error"] is last["error"] is None
    for number, (result, (_, cause)) in enumerate(zip(errors, bad, strict=True), 3):
        assert result["error"]["line"] == number and result["error"]["message"].startswith(f"line {number}: ")
        assert cause in result["error"]["message"]
    assert errors[-2]["response"]["status_code"] == 422


def test_the_server_is_kept_full_past_a_slow_request_and_the_order_is_kept(run_on, files, scripted):
    prompts = [str(number) for number in range(500)]
    write(files[0], map(request, prompts, prompts))
    scripted.hold = {"0": 500} | dict.fromkeys(prompts[1:16], 16)
    assert run_on(scripted.url).exit_code == 0
    assert texts(files[1]) == prompts and scripted.most_in_flight == 16


def test_results_behind_a_slow_request_are_bounded(run_on, files, scripted, monkeypatch):
    monkeypatch.setattr(sender, "_MAX_WAITING_BYTES", 30_000)  # more than the first 16 results, which may come at once
    monkeypatch.setattr(sender, "_HEALTH_INTERVAL_S", 0.01)
    write(files[0], [request(number, str(number)) for number in range(500)])
    scripted.hold = {"0": 501}
    ticks = []

    def release_once_settled(_, trouble):
        ticks.append(scripted.received)
        if len(ticks) > 20 and ticks[-20] == ticks[-1] > 16 and scripted.hold:
            ticks.insert(0, scripted.received)
            scripted.hold = {}

    monkeypatch.setattr("lockstep.launcher.clients.batch.progress.Progress.show", release_once_settled)
    assert run_on(scripted.url).exit_code == 0
    assert 16 < ticks[0] < 100 and len(read(files[1])) == 500


def test_overload_is_waited_out_and_a_failure_is_tried_three_times(run_on, files, scripted):
    scripted.script = {"busy": [429] * 5, "flaky": [424, 503], "broken": [424] * 9, "wrong": [422] * 9}
    write(files[0], [request(prompt, prompt) for prompt in scripted.script])
    assert run_on(scripted.url).exit_code == 1
    codes = [result["error"] and result["error"]["code"] for result in read(files[1])]
    assert codes == [None, None, "server_error", "invalid_request"]
    assert scripted.calls == {"busy": 5, "flaky": 2, "broken": 3, "wrong": 1}


def test_an_outage_is_no_lines_fault(run_on, files, scripted, nobody):
    write(files[0], [request(number) for number in range(3)])
    scripted.healthy = False
    for url, message in [(nobody, "cannot reach"), (scripted.url, "gave up after 0.5 s")]:
        result = run_on(url, "--timeout", 0.5)
        assert result.exit_code == 2 and message in result.output and read(files[1]) == []
    scripted.healthy = True
    assert run_on(scripted.url).exit_code == 0 and len(read(files[1])) == 3


def test_it_resumes_wherever_the_output_was_cut(run_on, files, scripted):
    write(files[0], [request(number, f"é{number}") for number in range(3)])
    run_on(scripted.url)
    whole = files[1].read_bytes()
    first = whole.index(b"\n")
    for size in (0, 5, whole.index("é".encode()) + 1, first, first + 1, first + 40, len(whole)):
        files[1].write_bytes(whole[:size])
        scripted.received = 0
        assert run_on(scripted.url).exit_code == 0
        assert texts(files[1]) == ["é0", "é1", "é2"]
        assert scripted.received == 3 - whole[: size + 1].count(b"\n")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\r\n"), ("utf-8", "\r"), ("utf-16-le", "\r\n"), ("utf-16-be", "\n"), ("utf-32-le", "\n")],
)
def test_it_resumes_into_an_output_that_was_saved_again(run, run_on, files, scripted, mark, encoding, newline):
    prompts = [f"\u0a05\u0100\u0a05🦜{number}" for number in range(3)]  # in UTF-16, these hold a newline's bytes
    write(files[0], map(request, range(3), prompts))
    run_on(scripted.url)
    lines = files[1].read_text().splitlines()
    one, two = (len((mark + newline.join(lines[:count])).encode(encoding)) for count in (1, 2))
    whole = (mark + newline.join(lines)).encode(encoding)
    parrot = whole.index("🦜".encode(encoding), one)
    for size, kept in [(9, 0), (one, 1), (parrot + 1, 1), (parrot + 2, 1), (two + len(newline.encode(encoding)), 2)]:
        files[1].write_bytes(whole[:size])
        assert run_on(scripted.url).exit_code == 0
        after = files[1].read_bytes().decode(encoding).removeprefix(mark).splitlines()
        assert after[:kept] == lines[:kept]
        assert [json.loads(line)["response"]["body"]["choices"][0]["text"] for line in after] == prompts
    assert run(commands.verify, files[1], "--url", scripted.url).exit_code == 0


def test_another_file_is_never_written_over(run, run_on, files, scripted):
    write(files[0], [request(0), request(1)])
    run_on(scripted.url)
    results = files[1].read_bytes()
    for requests, output, cause in [
        ([request(0), request(1, "Edited")], results + b'{"id":"batch', "not the result of line 2 of the input"),
        ([request(0)], results, "not the result of any line"),
        ([request(0)], results.partition(b"\n")[0].replace(b'"version":2', b'"version":9'), "version 9"),
        ([request(0)], b"My notes", "not valid JSON"),
        ([request(0)], json.dumps(request(0)).encode() + b"\n", "not a result of `lockstep run`"),
    ]:
        write(files[0], requests)
        files[1].write_bytes(output)
        result = run_on(scripted.url)
        assert result.exit_code == 2 and cause in result.output and files[1].read_bytes() == output


def test_two_runs_do_not_share_an_output(files, scripted):
    write(files[0], [request(0, "held")])
    scripted.hold = {"held": 2}
    start = partial(execute, "lockstep", "run", files[0], "-o", files[1], "--url", scripted.url)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(start)
        wait_until(lambda: scripted.received, "the first run")
        second = start()
        scripted.hold = {}
    assert first.result().returncode == 0 and "another run is writing" in the_error(second.stdout)


def test_what_cannot_work_is_one_line(run, run_on, files, other, scripted):
    assert "cannot read" in run_on(scripted.url).output and not files[1].exists()
    write(files[0], [request(0)])
    for result, message in [
        (run_on(other(api_key="secret").url), "--api-key"),
        (run_on(other().url), "does not report token ids"),
        (run_on(scripted.url + "/elsewhere"), "answered 404"),
        (run_on(scripted.url, "--model-id", "m"), "not both"),
        (run(commands.run, files[0], "-o", "/dev/full", "--url", scripted.url), "No space left"),
        (run(commands.run, files[0], "-o", files[1] / "x", "--url", scripted.url), "cannot write"),
    ]:
        assert result.exit_code == 2 and message in result.output
    started = execute("lockstep", "run", files[0], "-o", files[1], "--model-id", "./nowhere")
    assert started.returncode == 2 and "neither a folder nor a hub id" in started.stdout


@pytest.mark.stress
def test_a_run_that_is_killed_takes_its_server_along_and_resumes_to_the_same_answers(files, tiny, tiny_model, run):
    write(files[0], [request(number, f"Story {number}", seed=number, max_tokens=40) for number in range(40)])
    expected = files[1].with_name("expected.jsonl")
    assert run(commands.run, files[0], "-o", expected, "--url", tiny.url).exit_code == 0
    arguments = ("run", files[0], "--output", files[1], "--model-id", tiny_model, *LIGHT)
    for number, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130)]:
        size = files[1].stat().st_size if files[1].exists() else 0
        with subprocess.Popen(command("lockstep", *arguments, "--concurrency", 1), stderr=subprocess.PIPE) as process:
            wait_until(lambda size=size: files[1].exists() and files[1].stat().st_size > size, "a result")
            process.send_signal(signal.SIGSTOP)
            pids = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
            assert b"Traceback" not in process.communicate(timeout=TIMEOUT_S)[1] and process.returncode == status
        assert_all_end(pids)
        assert len(pids) >= 3 and 0 < files[1].read_bytes().count(b"\n") < 40
    before = files[1].read_bytes()
    resumed = execute("lockstep", *arguments)
    assert resumed.returncode == 0 and "Resuming at line" in resumed.stdout
    assert answers(files[1]) == answers(expected) and files[1].read_bytes().startswith(before)


def test_sigterm_ends_a_busy_run_without_a_word_of_noise(files, scripted):
    write(files[0], (request(number) for number in range(5000)))
    arguments = command("lockstep", "run", files[0], "-o", files[1], "--url", scripted.url)
    for _ in range(4):
        before = scripted.received
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda before=before: scripted.received > before + 20, "some answers")
            process.terminate()
            out, err = process.communicate(timeout=TIMEOUT_S)
        assert process.returncode == 130 and not out and err.endswith("the same command resumes.\n")


def peak_bytes(*arguments):
    process = subprocess.Popen(command("lockstep", *arguments), stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:  # not by rusage, whose peak starts at the size of the process that forked
        with open(f"/proc/{process.pid}/status") as status:
            peak = max([peak, *(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))])
        time.sleep(0.02)
    assert process.returncode == 0
    return peak


@pytest.mark.soak
def test_100_000_lines_take_flat_memory(tmp_path, scripted):
    peaks = {}
    for count in (1_000, 100_000):
        source = write(tmp_path / f"{count}.jsonl", (request(n, f"{n} " * 40) for n in range(count)))
        output = tmp_path / f"{count}-out.jsonl"
        answer = ("run", source, "--output", output, "--url", scripted.url)
        peaks[count] = [peak_bytes(*each) for each in (answer, answer, ("verify", output, "--url", scripted.url))]
        assert output.read_bytes().count(b"\n") == count
        print(f"{count} lines; peak MiB of run, resume and verify:", [round(peak / 2**20, 1) for peak in peaks[count]])
    assert all(large < small + (8 << 20) for small, large in zip(*peaks.values(), strict=True))
