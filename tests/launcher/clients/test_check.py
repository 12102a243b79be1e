import pytest

from lockstep.launcher.clients.check import check
from tests.launcher.helpers import light_server


@pytest.mark.parametrize(("option", "api"), [("auto", "tgi"), ("completions", "completions"), ("chat", "chat")])
def test_lockstep_passes(run, tiny, option, api):
    result = run(check, tiny.url, "--api", option, "--max-tokens", 8, "--rounds", 1, "--seed", 1)
    assert result.exit_code == 0, result.output
    assert f"SAME: every token and logprob was equal in 6 repeats (through the {api} API" in result.output


@pytest.mark.parametrize("api", ["auto", "chat"])
def test_a_server_that_drifts_under_load_is_shown_where(run, other, api):
    result = run(check, other("drift").url, "--api", api)
    assert result.exit_code == 1
    assert "amid traffic, token 3, ' w2': logprob -1.0 became -1.0000001" in result.output
    assert "amid traffic, token 5: ' w4' (logprob -1.0) became ' other' (logprob -1.0)" in result.output
    assert "sent again" not in result.output


def test_every_replica_is_reached(run, small_model):
    with light_server(small_model, "--num-replicas", 2, "--max-total-tokens", 4096) as server:
        result = run(check, server.url, "--max-tokens", 8, "--rounds", 1, "--traffic", 1)
    assert result.exit_code == 0 and "equal in 12 repeats (through the tgi API, on 2 of 2 replicas" in result.output


def test_a_replica_that_differs_or_is_down_is_named(run, other):
    rogue, down = run(check, other("rogue").url), run(check, other("down").url)
    assert rogue.exit_code == 1 and "on replica 2, token 1, ' w0': logprob -1.0 became -1.5" in rogue.output
    assert down.exit_code == 2 and "replica 1 was not reached: replica 1 is down" in down.output


def test_a_logprob_alone_is_a_difference(run, other):
    result = run(check, other("cache").url)
    assert result.exit_code == 1
    assert "sent again, token 1, ' w0': logprob -1.0 became -1.5" in result.output
    assert "DIFFERENT: 12 of 12" in result.output


def test_without_logprobs_the_text_is_compared_and_that_is_said(run, other):
    same, different = run(check, other("mute").url), run(check, other("mute", "drift").url)
    assert (same.exit_code, different.exit_code) == (0, 1)
    assert "reported no logprobs" in same.output
    assert "character 14: 'w4 w5" in different.output


def test_overload_is_waited_out_and_the_key_and_model_are_sent(run, other):
    server = other("busy", api_key="secret")
    assert run(check, server.url + "/v1/", "--api-key", "secret", "--rounds", 1).exit_code == 0
    assert {body["model"] for body in server.bodies} == {"other"}


def test_a_check_that_cannot_be_made_is_neither_verdict(run, other, nobody):
    for arguments, message in [
        ([nobody], "cannot reach"),
        (["ftp://127.0.0.1"], "is not a server's address"),
        (["http://127.0.0.1:99999"], "is not a server's address"),
        ([other(api_key="secret").url], "--api-key"),
        ([other().url, "--api", "tgi"], "/generate answered 404"),
        ([other("empty").url], "nothing was compared"),
    ]:
        result = run(check, *arguments)
        assert result.exit_code == 2
        assert message in result.output
