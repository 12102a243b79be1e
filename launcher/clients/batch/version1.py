"""Replays a result of format version 1 as Lockstep 0.1.0 made it, on a server of that release or of a later one."""

import contextlib
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from lockstep.launcher.clients.batch import results
from lockstep.launcher.clients.batch.requests import CHAT, BatchRequest
from lockstep.launcher.clients.batch.sender import Sender
from lockstep.launcher.clients.terminal import ServerError
from lockstep.proto.results import PROOF_MEMBER, StoredResult

RELEASE, COMMIT = "0.1.0", "a9ac3c9"
NEWER_MEMBERS = ("seeds", "template_date", "release", "commit", "identity")  # of `lockstep`

_NEWER_IN_REPLIES = ("seed", "prompt_token_ids", "completion_tokens_details")
_NO_DEFAULTS = {"temperature": 1, "top_k": 0, "top_p": 1, "typical_p": 1, "min_p": 0, "repetition_penalty": 1}
_MOST_CHOICES = 1024

Reply = dict[str, Any]


async def replays(sender: Sender, request: BatchRequest, stored: StoredResult) -> AsyncIterator[StoredResult]:
    """Without generation_config.json's sampling, and then with the server's: a result does not say which it had."""
    was = stored.response.body if stored.response else None
    seed = stored.lockstep.seed if (own := results.own_seed(request)) is None else own
    body = results.pinned_body(request, seed, _day(was) if request.url == CHAT else None)
    unset = {name: value for name, value in _NO_DEFAULTS.items() if body.get(name) is None}
    for defaults in (unset, {}) if unset else ({},):
        reply = await _reply(sender, request, body | defaults)
        _leave_out_newer(reply, was)
        _restore_padding(reply, was)
        result = results.success(request, seed, reply)
        result.lockstep.version = 1
        yield result


async def _reply(sender: Sender, request: BatchRequest, body: dict[str, Any]) -> Reply:
    """Choice i had `seed + i`, which later servers do not give it, so each is asked for alone."""
    wanted, seed = body.get("n") or 1, body["seed"]
    tries = wanted if request.url == CHAT else body.get("best_of") or wanted
    if not (type(wanted) is type(tries) is type(seed) is int and 0 < wanted <= tries <= _MOST_CHOICES):
        wanted, bodies = 1, [body]  # the server says what is wrong with it
    else:
        bodies = [body | {"n": 1, "best_of": None, "seed": (seed + index) % 2**64} for index in range(tries)]
    scored = body.get("logprobs") is not None and body["logprobs"] is not False
    asked = {"return_token_ids": True} | ({} if scored else {"logprobs": True if request.url == CHAT else 0})
    replies = [await sender.call(request.url, each | asked) for each in bodies]
    try:
        whole = _joined(replies, wanted, bool(body.get("return_tokens_as_token_ids")))
        for choice in whole["choices"]:
            if not body.get("return_token_ids"):
                del choice["token_ids"]
            if not scored:
                choice["logprobs"] = None
    except (LookupError, TypeError, ValueError):
        raise ServerError(results.NO_PROOF) from None
    return whole


def _joined(replies: list[Reply], wanted: int, named_by_id: bool) -> Reply:
    """One reply with the `wanted` choices of each prompt, and with a proof."""
    kept: list[tuple[dict[str, Any], list[Any]]] = []
    for prompt in range(len(replies[0]["choices"])):
        tried = [(reply["choices"][prompt], _tokens(reply, prompt, named_by_id)) for reply in replies]
        kept += tried if len(tried) == wanted else sorted(tried, key=lambda each: -_mean_logprob(each[1]))[:wanted]
    whole, *others = replies
    for usage in (reply["usage"] for reply in others):
        for name in ("completion_tokens", "total_tokens"):
            whole["usage"][name] += usage["completion_tokens"]
        for name, count in usage.get("completion_tokens_details", {}).items():
            whole["usage"]["completion_tokens_details"][name] += count
    whole["choices"] = [choice | {"index": index} for index, (choice, _) in enumerate(kept)]
    proof = whole.get(PROOF_MEMBER, {})
    whole[PROOF_MEMBER] = proof | {"fingerprint": whole["system_fingerprint"], "tokens": [each for _, each in kept]}
    return whole


def _tokens(reply: Reply, index: int, named_by_id: bool) -> list[Any]:
    choice = reply["choices"][index]
    ids, scores = choice["token_ids"], choice["logprobs"]
    if "content" not in scores:
        texts, logprobs = scores["tokens"], scores["token_logprobs"]
    elif PROOF_MEMBER in reply:  # a later release's chat lists only the tokens of its content
        tokens = reply[PROOF_MEMBER]["tokens"][index]
        return [(id, logprob, f"token_id:{id}" if named_by_id else text) for id, logprob, text in tokens]
    else:
        texts, logprobs = ([entry[name] for entry in scores["content"]] for name in ("token", "logprob"))
    return list(zip([None] * (len(texts) - len(ids)) + ids, logprobs, texts, strict=True))


def _mean_logprob(tokens: list[Any]) -> float:
    logprobs = [logprob for id, logprob, _ in tokens if id is not None]
    return sum(logprobs) / max(len(logprobs), 1)


def _day(reply: Any) -> str | None:
    with contextlib.suppress(LookupError, OSError, OverflowError, TypeError, ValueError):
        return datetime.fromtimestamp(reply["created"], UTC).date().isoformat()
    return None


def _restore_padding(now: Reply, was: Any) -> None:
    """A chat's text kept the space with which a SentencePiece tokenizer pads the first word."""
    with contextlib.suppress(LookupError, TypeError):
        for choice, old, tokens in zip(now["choices"], was["choices"], now[PROOF_MEMBER]["tokens"], strict=False):
            padded, first = " " + (choice["message"]["content"] or ""), tokens[0][2]
            spelt = "".join(text for _, _, text in tokens)
            fits = first.startswith("token_id:") or _indent(spelt) >= _indent(padded)
            if fits and old["message"]["content"] == padded:
                choice["message"]["content"] = padded


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def _leave_out_newer(now: Any, was: Any) -> None:
    if isinstance(now, dict) and isinstance(was, dict):
        for name in set(_NEWER_IN_REPLIES).difference(was):
            now.pop(name, None)
        for name in ("usage", "choices"):
            _leave_out_newer(now.get(name), was.get(name))
    elif isinstance(now, list) and isinstance(was, list):
        for pair in zip(now, was, strict=False):
            _leave_out_newer(*pair)
