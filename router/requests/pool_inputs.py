"""Turns the inputs of one pool request into ids that fit the model. An input that cannot is refused by its index."""

from array import array
from collections.abc import Sequence
from datetime import date
from functools import partial

from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import ContextLengthExceeded, InvalidField
from lockstep.router.limits import MAX_POOL_PROMPT_CHARS
from lockstep.router.requests import validation
from lockstep.router.requests.pool_request import Input, Pair, PoolRequest
from lockstep.router.requests.prompts import Prompts
from lockstep.router.text.control import Prompt
from lockstep.router.text.inputs import Clip, Encoded, Frame, cut, longest_first
from lockstep.router.text.loading import ModelText

_TEMPLATE_DATE = date(2025, 1, 1)  # a stored vector must not depend on the day on which it was made
_IDS_PER_CHAR = 4  # that take as long to check as it does to tokenize
_SEAM_TOKENS = 16  # more than are lost where a text is cut by its characters


class PoolInputs:
    """Texts are raw prompts, framed by the tokenizer: a special token that one spells is read as that token."""

    def __init__(self, request: PoolRequest, text: ModelText, prompts: Prompts) -> None:
        self._request, self._text, self._prompts = request, text, prompts
        self._tokenizer, self._rules, self._info = text.tokenizer, text.inputs, prompts.info
        self._prompt = _prompt(request, self._info)
        self._limit = min(request.truncate_to or self._info.max_input_tokens, self._info.max_input_tokens)
        self._truncates = request.truncate or request.truncate_to is not None
        self._side = request.truncation_side or self._rules.truncation_side
        self._query: tuple[str, Clip] | None = None  # a query is read once, however many documents it has
        self._valid: set[str] = set()  # and checked once

    def chars(self, index: int) -> int:
        """About what it costs to encode that input."""
        given = self._request.inputs[index]
        if isinstance(given, Pair):
            return len(self._prompt) + len(given.first) + len(given.second)
        return len(self._prompt) + len(given) if isinstance(given, str) else len(given) // _IDS_PER_CHAR

    async def encode(self, indices: range, chars: int) -> list[Encoded]:
        return await self._prompts.run(chars, lambda: self._encode(indices))

    async def text_of(self, texts: Sequence[str]) -> str:
        return self._prompt + texts[0]

    async def skipped_rows(self) -> int:
        """How many of a text's first tokens are its prompt's, for a model that pools without those."""
        if self._info.task.include_prompt or not self._prompt:
            return 0
        ids = await self._prompts.run(
            len(self._prompt), lambda: self._tokenizer.encode(self._prompt, True, limit=self._limit)
        )
        return len(ids) - (bool(ids) and ids[-1] in self._tokenizer.special_ids)

    def _encode(self, indices: range) -> list[Encoded]:
        inputs = self._request.inputs[indices.start : indices.stop]
        for index, given in zip(indices, inputs, strict=True):
            self._check_text(index, given)
        singles = iter(self._clip([self._prompt + each for each in inputs if isinstance(each, str)]))
        firsts = {each.first: self._first(each.first) for each in inputs if isinstance(each, Pair)}
        count_all = any(first.count > self._limit for first in firsts.values())
        seconds = iter(self._clip([each.second for each in inputs if isinstance(each, Pair)], count_all))
        encoded = []
        for index, given in zip(indices, inputs, strict=True):
            if isinstance(given, str):
                each = self._single(index, self._rules.single, next(singles))
            elif isinstance(given, Pair):
                each = self._pair(index, firsts[given.first], next(seconds))
            else:
                each = self._from_ids(index, given)
            encoded.append(self._checked(index, each))
        return encoded

    def _check_text(self, index: int, given: Input) -> None:
        for text in () if isinstance(given, list) else (given,) if isinstance(given, str) else given:
            if not text.isascii() and text not in self._valid:
                validation.check_text(text, f"`inputs`[{index}]")
                self._valid.add(text)

    def _clip(self, texts: Sequence[str], count_all: bool = False) -> list[Clip]:
        """Whole counts tell truncation which of two overlong texts is the longer."""
        return self._tokenizer.clip(texts, self._limit, self._side, count_all and self._truncates)

    def _first(self, text: str) -> Clip:
        query = self._query  # another thread may replace it
        if query is None or query[0] != text:
            self._query = query = text, self._clip([self._prompt + text], count_all=True)[0]
        return query[1]

    def _single(self, index: int, frame: Frame, clip: Clip) -> Encoded:
        if frame.size + clip.count <= self._limit:
            return frame.around(clip.ids)
        return frame.around(cut(clip.ids, self._room(index, frame, clip), self._side))

    def _pair(self, index: int, first: Clip, second: Clip) -> Encoded:
        frame, most = self._rules.pair, self._request.truncate_second_to
        if most is not None and second.count > most:
            second = Clip(cut(second.ids, most, self._side), most)
        if frame.size + first.count + second.count <= self._limit:
            return frame.around(first.ids, second.ids)
        kept = longest_first(first.count, second.count, self._room(index, frame, first, second))
        return frame.around(cut(first.ids, kept[0], self._side), cut(second.ids, kept[1], self._side))

    def _from_ids(self, index: int, ids: list[int]) -> Encoded:
        if ids and not 0 <= min(ids) <= max(ids) < self._info.vocab_size:
            raise InvalidField(
                f"`inputs`[{index}] has a token id outside the model's 0 to {self._info.vocab_size - 1}; send text, or "
                "ids of the model's own tokenizer. LangChain's OpenAIEmbeddings sends text with "
                "check_embedding_ctx_length=False"
            )
        if len(ids) <= self._limit:
            return Encoded(array("i", ids))
        frame, inner = self._rules.single.inside(ids)
        return self._single(index, frame, Clip(inner, len(inner)))

    def _room(self, index: int, frame: Frame, *clips: Clip) -> int:
        """For the texts of an overlong input, if it may be truncated."""
        if not self._truncates:
            count = frame.size + sum(clip.count for clip in clips)
            given = count if all(clip.whole for clip in clips) else f"at least {count}"
            raise ContextLengthExceeded(
                f"`inputs`[{index}] has {given} tokens, and the model takes at most {self._limit}; "
                "shorten it, or ask for truncation with `truncate`"
            )
        if self._limit < frame.size + len(clips):
            raise InvalidField(
                f"`inputs`[{index}] cannot be truncated to {self._limit} tokens: the model puts {frame.size} around it"
            )
        return self._limit - frame.size

    def _checked(self, index: int, encoded: Encoded) -> Encoded:
        ids, info = encoded.ids, self._info
        if not ids:
            raise InvalidField(f"`inputs`[{index}] cannot be empty: it has no tokens")
        if (highest := max(ids)) >= info.vocab_size:
            raise InvalidField(f"`inputs`[{index}] has the token {highest}, for which the model has no embedding")
        while ids[-1] == info.task.pad_id and len(ids) > 1:
            ids.pop()
        return encoded if info.token_types > 1 else Encoded(ids)


class TemplatedInputs(PoolInputs):
    """Texts are messages in the model's chat template. Only the template writes control tokens: a text stays text."""

    def __init__(self, request: PoolRequest, text: ModelText, prompts: Prompts) -> None:
        super().__init__(request, text, prompts)
        self._short: dict[tuple[str, int], slice] = {}

    async def encode(self, indices: range, chars: int) -> list[Encoded]:
        return [self._checked(index, await self._encode_one(index)) for index in indices]

    async def skipped_rows(self) -> int:
        return 0

    async def _encode_one(self, index: int) -> Encoded:
        given, most = self._request.inputs[index], self._request.truncate_second_to
        self._check_text(index, given)
        if isinstance(given, list):
            return self._from_ids(index, given)
        if isinstance(given, str) and self._info.task.answers:
            raise InvalidField(f"`inputs`[{index}] must be a pair: the model scores a document against a query")
        texts = [given] if isinstance(given, str) else list(given)
        if most is not None and len(texts) == 2:
            texts[1] = await self._shortened(texts[1], most)
        # What cannot be used is dropped before the template, or a long query would be read with every document.
        usable = [await self._shortened(text, self._limit + _SEAM_TOKENS) for text in texts]
        ids = await self._render(usable)
        if len(ids) <= self._limit and usable == texts:
            return Encoded(array("i", ids))
        frame = Frame.shared_by(*[await self._render([filler] * len(texts)) for filler in ("a", "1")])
        inner = ids[len(frame.ids[0]) : len(ids) - len(frame.ids[1])]
        count = max(len(ids), self._limit + 1) - frame.size
        return self._single(index, frame, Clip(inner, count, usable == texts))

    async def _shortened(self, text: str, most: int) -> str:
        if (text, most) not in self._short:
            shorten = partial(self._tokenizer.shorten, Prompt(text), most, self._side)
            self._short[text, most] = await self._prompts.run(len(text), shorten)
        return text[self._short[text, most]]

    async def _render(self, texts: Sequence[str]) -> list[int]:
        prompt = await self.text_of(texts)
        return await self._prompts.run(len(prompt), lambda: self._tokenizer.encode(prompt, False))

    async def text_of(self, texts: Sequence[str]) -> str:
        templates, roles = self._text.templates, ("user",) if len(texts) == 1 else ("query", "document")
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        if self._prompt:
            own = self._request.prompt is None
            messages.insert(
                0, {"role": "system", "content": templates.control.mark(self._prompt) if own else self._prompt}
            )
        options = {"add_generation_prompt": False, **self._info.task.chat_options}
        return await templates.render(messages, None, options, _TEMPLATE_DATE)


def _prompt(request: PoolRequest, info: FleetInfo) -> str:
    prompts, name = info.task.prompts, request.prompt_name
    if request.prompt is not None:
        if name is not None:
            raise InvalidField("give `prompt` or `prompt_name`, not both")
        validation.check_text(request.prompt, "`prompt`")
        if len(request.prompt) > MAX_POOL_PROMPT_CHARS:
            raise InvalidField(f"`prompt` must have at most {MAX_POOL_PROMPT_CHARS} characters")
        return request.prompt
    if name is not None and name not in prompts:
        known = f"must be one of {', '.join(prompts)}" if prompts else "is given, but the model has no named prompts"
        raise InvalidField(f"`prompt_name` {known}")
    return prompts.get(name or info.task.default_prompt or "", "")
