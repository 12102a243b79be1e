"""The range of every request field. Messages are TGI's wherever it has one. Comparisons are written to refuse NaN."""

import dataclasses
from collections.abc import Sequence, Set
from typing import Any

from lockstep.proto.sampling import MAX_LOGIT_BIASES, MAX_TOP_N, RANGES, Sampling
from lockstep.proto.settings import RouterSettings
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import ContextLengthExceeded, InvalidField, InvalidRequest
from lockstep.router.limits import MAX_GRAMMAR_CHARS, MAX_STOP_CHARS
from lockstep.router.requests.request import Request
from lockstep.router.text.grammar import Grammar

# TGI generates this many tokens at a time and checks only the first slice, so its clients may ask for any more.
_TGI_SLICE_TOKENS = 1024


def check_request(request: Request, settings: RouterSettings, limits: FleetInfo) -> None:
    """All that can be told without tokenizing."""
    if (request.kind == "pool") == (limits.task.kind == "generate"):
        raise InvalidRequest(f"the model cannot serve this request: it is one that can only {limits.task.kind}")
    if request.kind == "pool":  # it samples nothing
        return
    _check_sampling(request.sampling, min(settings.max_top_n_tokens, MAX_TOP_N))
    _check_logit_bias(request.sampling.logit_bias, limits.vocab_size)
    _check_stops(request.stop, settings.max_stop_sequences)
    if request.kind == "generate" and (most := request.max_new_tokens) is not None:
        _require(most > 0, "`max_new_tokens` must be strictly positive")
        if request.sampling.min_tokens > most:
            raise InvalidField(f"`min_tokens` must be <= the {_shown(most)} tokens that are asked for")
    _require(request.seed is None or -(2**63) <= request.seed < 2**64, "`seed` must fit in 64 bits")
    if request.truncate is not None and not 0 < request.truncate <= limits.max_input_tokens:
        raise InvalidField(
            f"`truncate` must be strictly positive and less than {limits.max_input_tokens}. "
            f"Given: {_shown(request.truncate)}"
        )
    if request.grammar is not None:
        check_grammar(request.grammar, settings)


def check_grammar(grammar: Grammar, settings: RouterSettings) -> None:
    _require(settings.grammar_support, "grammar is not supported: the server runs with --disable-grammar-support")
    if (size := grammar.chars) > MAX_GRAMMAR_CHARS:
        raise InvalidField(f"`grammar` must have at most {MAX_GRAMMAR_CHARS} characters. Given: {size}")


def check_text(text: str, field: str = "`inputs`") -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise InvalidField(f"{field} is not valid Unicode: character {error.start} is a lone surrogate") from None


def check_ids(ids: Sequence[int], vocab_size: int) -> None:
    _require(len(ids) > 0, "`inputs` cannot be empty: it has no tokens")
    for token_id in (min(ids), max(ids)):
        if not 0 <= token_id < vocab_size:
            raise InvalidField(f"`inputs` has token id {_shown(token_id)}; the model knows 0 to {vocab_size - 1}")


def new_token_limit(prompt_tokens: int, wanted: int | None, limits: FleetInfo, counted_all: bool = True) -> int:
    """How many tokens the request may generate. `counted_all` is false where a long prompt was not read to its end."""
    given = str(prompt_tokens) if counted_all else f"at least {prompt_tokens}"
    room = limits.max_total_tokens - prompt_tokens
    if min(wanted or 0, _TGI_SLICE_TOKENS) > room:
        raise ContextLengthExceeded(
            f"`inputs` tokens + `max_new_tokens` must be <= {limits.max_total_tokens}. "
            f"Given: {given} `inputs` tokens and {_shown(wanted or 0)} `max_new_tokens`"
        )
    if prompt_tokens > limits.max_input_tokens or room == 0:
        raise ContextLengthExceeded(f"`inputs` must have less than {limits.max_input_tokens} tokens. Given: {given}")
    return room if wanted is None else min(wanted, room)


def sampling_record(
    request: Request, settings: RouterSettings, vocab_size: int, seed: int, prompt_length: int, eos_ids: Set[int]
) -> Sampling:
    """A checked request's sampling as the shards get it, with every value inside what its 32 bits hold."""
    asked = request.sampling
    end_ids = {token for token in eos_ids | request.stop_ids if token < vocab_size} if asked.min_tokens else set()
    # The model's makers forbid these. A finite bias still leaves a token to pick where a grammar allows no other.
    suppressed = {
        token: -100.0 for token in settings.sampling_defaults.get("suppress_tokens", ()) if token < vocab_size
    }
    biases = suppressed | dict(asked.logit_bias)
    if len(biases) > MAX_LOGIT_BIASES:
        most = MAX_LOGIT_BIASES - len(suppressed)
        raise InvalidField(f"`logit_bias` supports up to {most} tokens beside the model's `suppress_tokens`")
    if len(end_ids | biases.keys()) > MAX_LOGIT_BIASES:
        most = MAX_LOGIT_BIASES - len(eos_ids) - len(suppressed)
        raise InvalidField(f"with `min_tokens`, `logit_bias` supports up to {most} tokens, less any `stop_token_ids`")
    fitted: dict[str, Any] = {name: limits.fitted(getattr(asked, name)) for name, limits in RANGES.items()}
    fitted["top_k"] = asked.top_k if asked.top_k < vocab_size else 0
    return dataclasses.replace(
        asked,
        **fitted,
        seed=seed,
        end_ids=tuple(sorted(end_ids)),
        prompt_length=prompt_length,
        watermark_gamma=settings.watermark_gamma if request.watermark else 0.0,
        watermark_delta=settings.watermark_delta if request.watermark else 0.0,
        logit_bias=tuple(biases.items()),
    )


def _check_sampling(sampling: Sampling, max_top_n: int) -> None:
    for name, limits in RANGES.items():
        if problem := limits.problem(name, getattr(sampling, name)):
            raise InvalidField(problem)
    if not 0 <= sampling.top_n <= max_top_n:
        raise InvalidField(f"`top_n_tokens` must be >= 0 and <= {max_top_n}. Given: {_shown(sampling.top_n)}")


def _check_logit_bias(biases: tuple[tuple[int, float], ...], vocab_size: int) -> None:
    if len(biases) > MAX_LOGIT_BIASES:
        raise InvalidField(f"`logit_bias` supports up to {MAX_LOGIT_BIASES} tokens. Given: {len(biases)}")
    for token_id, bias in biases:
        if not 0 <= token_id < vocab_size:
            raise InvalidField(f"`logit_bias` has token id {_shown(token_id)}; the model knows 0 to {vocab_size - 1}")
        _require(-100 <= bias <= 100, "`logit_bias` values must be >= -100 and <= 100")


def _check_stops(stops: tuple[str, ...], max_stops: int) -> None:
    if len(stops) > max_stops:
        raise InvalidField(f"`stop` supports up to {max_stops} stop sequences. Given: {len(stops)}")
    for stop in stops:
        if not 0 < len(stop) <= MAX_STOP_CHARS:
            raise InvalidField(f"a `stop` sequence must have 1 to {MAX_STOP_CHARS} characters. Given: {len(stop)}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidField(message)


def _shown(number: int) -> str:
    # Python refuses to print an integer of thousands of digits.
    return str(number) if abs(number) <= 2**64 else "a number beyond 64 bits"
