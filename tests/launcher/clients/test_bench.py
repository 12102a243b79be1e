import json
import statistics
from xml.etree import ElementTree

import numpy as np
import pytest

from lockstep.launcher.clients.check import check
from lockstep.launcher.tools.bench import bench
from lockstep.launcher.tools.load import measure, percentile
from lockstep.launcher.tools.workloads import WORKLOADS, Workload

SMALL = ("--input-tokens", 10, "--output-tokens", 4)


def test_a_length_in_words_is_one_in_tokens(tiny):
    workload = Workload(input_tokens=(200, 200), output_tokens=(5, 5), shared_tokens=100, requests=4, concurrency=2)
    result = measure(tiny.url, workload, seed=1)
    assert (result.failed, result.cut_short) == (0, 0)
    assert result.output_tokens_per_s * result.seconds == pytest.approx(4 * 5)
    assert result.input_tokens_per_s * result.seconds == pytest.approx(4 * 300, rel=0.01)
    assert 0 < result.first_token_p50_ms <= result.first_token_p99_ms <= 1000 * result.seconds


def test_servers_side_by_side(run, other, tmp_path):
    first, second = other(), other("plain")
    files = ("--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg")
    result = run(bench, first.url, second.url, *SMALL, "--concurrency", "1,2", "--runs", 3, *files)
    assert result.exit_code == 0
    assert [line.split()[:3] for line in result.stdout.splitlines() if "custom" in line] == [
        ["custom", server.url.removeprefix("http://"), load] for load in "12" for server in (first, second)
    ]

    report = json.loads((tmp_path / "out.json").read_text())
    assert (len(report["results"]), len(report["runs"])) == (4, 12)
    speeds = [each["output_tokens_per_s"] for each in report["runs"][:3]]
    assert report["results"][0]["output_tokens_per_s"] == statistics.median(speeds)
    assert [each["input_tokens_per_s"] is None for each in report["results"]] == [False, True] * 2

    prompts = [sorted(body["prompt"] for body in each.bodies if body.get("ignore_eos")) for each in (first, second)]
    assert prompts[0] == prompts[1]
    assert len(set(prompts[0])) == 3 * (3 + 6)  # no run finds another's prompts in a cache
    assert len(ElementTree.parse(tmp_path / "out.svg").findall(".//{*}circle")) == 2 * 4


@pytest.mark.parametrize(
    ("flags", "variable", "status", "seen"),
    [
        (["--api-key", "one", "--api-key", "two"], "unused", 0, [{"Bearer one"}, {"Bearer two"}]),
        (["--api-key", "", "--api-key", "two\n"], None, 0, [{None}, {"Bearer two"}]),
        (["--api-key", "one"], None, 2, [set(), set()]),
        ([], "one", 0, [{None}, {None}]),
    ],
)
def test_a_key_goes_only_to_its_own_server(run, other, flags, variable, status, seen):
    servers = other(), other()
    assert run(bench, *(server.url for server in servers), *SMALL, *flags, key=variable).exit_code == status
    assert [server.keys_seen for server in servers] == seen


@pytest.mark.parametrize("command", [bench, check])
def test_a_key_does_not_follow_a_redirect(run, other, command):
    named, elsewhere = other(), other()
    named.moved_to = elsewhere.url
    assert "answered 307" in run(command, named.url, key="secret").output
    assert (named.keys_seen, elsewhere.keys_seen) == ({"Bearer secret"}, set())


def test_all_named_workloads_run_by_default(run, other, tmp_path):
    result = run(bench, other().url, "--plot", tmp_path / "out.svg")
    assert result.exit_code == 0
    assert [line.split()[0] for line in result.stdout.splitlines()[-5:]] == list(WORKLOADS)


def test_a_seed_changes_the_words_and_not_the_work():
    def sizes(bodies):
        return [(len(body["prompt"].split()), body["max_tokens"]) for body in bodies]

    one, two = WORKLOADS["batch"].bodies(1), WORKLOADS["batch"].bodies(2)
    assert one == WORKLOADS["batch"].bodies(1) != two
    assert sizes(one) == sizes(two)
    assert len({tuple(body["prompt"].split()[:600]) for body in WORKLOADS["chat"].bodies(1)}) == 1
    answers = WORKLOADS["answers"].bodies(1)
    assert len({body["prompt"] for body in answers if body["prompt"].startswith("Question: ")}) == 6
    assert [body["temperature"] for body in answers] == [0, 0.8] * 3


@pytest.mark.parametrize(("load", "expected"), [({"concurrency": 3}, 3), ({"rate": 1000.0}, 8)])
def test_clients_wait_for_answers_and_a_rate_does_not(other, load, expected):
    server = other()
    server.hold_until = expected
    assert measure(server.url, Workload(requests=8, **load)).failed == 0
    assert server.most_in_flight == expected


def test_arrivals_keep_the_rate():
    assert Workload(rate=50.0, requests=5000).arrivals()[-1] == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize("count", [1, 2, 7, 100])
def test_percentiles(count):
    values = np.random.default_rng(0).random(count).tolist()
    for share in (0, 0.5, 0.99, 1):
        assert percentile(values, share) == pytest.approx(np.quantile(values, share))


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("busy", 1, "1 requests failed. The first: http"),
        ("cut", 1, "ended without a finish reason"),
        ("short", 0, "3 answers from http"),
    ],
)
def test_trouble_is_reported(run, other, tmp_path, fault, status, message):
    result = run(bench, other(fault).url, *SMALL, "--plot", tmp_path / "out.svg")
    assert result.exit_code == status
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 1, "cannot reach"),
        (["--workload", "single,fast"], 2, "'fast' is not one of single"),
        (["--input-tokens", "9-3"], 2, "--input-tokens"),
        (["--rate", "nan"], 2, "--rate"),
        (["--concurrency", "0"], 2, "--concurrency"),
        (["--rate", "1", "--concurrency", "1"], 2, "not both"),
        (["--json", "/no/such/folder/out.json"], 2, "cannot write"),
    ],
)
def test_mistakes(run, nobody, arguments, status, message):
    result = run(bench, nobody, *arguments)
    assert result.exit_code == status
    assert message in result.stderr
