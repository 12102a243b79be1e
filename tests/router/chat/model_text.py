"""A chat template with its tokenizer, and the chat core's grammar and parser for it, without a server."""

import asyncio
import json
import re
from itertools import pairwise
from types import SimpleNamespace

import tokenizers

from lockstep.router.chat.conversation import Conversation
from lockstep.router.chat.dialect import Dialect
from lockstep.router.chat.events import Arguments, CallStart, Reasoning, Text
from lockstep.router.chat.messages import Call, Message, plain
from lockstep.router.chat.prompter import Prompter
from lockstep.router.chat.reply import Reply
from lockstep.router.requests.request import Request
from lockstep.router.requests.turns import Turns
from lockstep.router.text.grammar.compiler import GrammarCompiler
from lockstep.router.text.loading import load_text
from tests.support.checkpoints import SPECIAL_TOKENS, write_tokenizer

EOS = 2
TAG = re.compile(r"<｜[\w▁]+｜>|<\|[\w\"]+\|?>|<\w+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]")


def typed(entries):
    """The message that transformers takes in this form."""
    calls = tuple(Call(call["id"], **call["function"]) for call in entries.get("tool_calls", ()))
    thought, name, call_id = map(entries.get, ("reasoning_content", "name", "tool_call_id"))
    return Message(entries["role"], plain(entries["content"]), thought, calls, name, call_id)


class ChatModel:
    def __init__(self, folder, template, tags=(), call_format=None, kind="byte-level", adapt=None):
        """Each of `tags` is one token. `adapt` may change the tokenizer further."""
        write_tokenizer(folder, kind, 900, list(SPECIAL_TOKENS))
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_special_tokens([tag for tag in tags if "|" in tag or "[" in tag])
        backend.add_tokens([tag for tag in tags if "|" not in tag and "[" not in tag])
        if adapt:
            adapt(backend)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template)
        self.text, self._runner = load_text(folder), asyncio.Runner()
        self._grammars = GrammarCompiler(self.text.tokenizer, backend.get_vocab_size())
        dialect = self._runner.run(Dialect.probe(self.text.templates, self.text.tokenizer, call_format))
        self._prompter = Prompter(self.text.templates, dialect, Turns())

    def close(self):
        self._grammars.close()
        self.text.templates.close()
        self._runner.close()

    def prepare(self, messages, grammar=None, **fields):
        ticket = SimpleNamespace(hold=SimpleNamespace(reserve=lambda size: None), replay=None)
        conversation = Conversation(messages=list(map(typed, messages)), **fields)
        return self._runner.run(self._prompter.prepare(ticket, conversation, Request(grammar=grammar)))

    def allows(self, request, reply):
        async def walk():
            [state] = await self._grammars.compile(request.grammar)
            try:
                for token in [*self.text.tokenizer.encode(reply, add_special_tokens=False), EOS]:
                    [mask] = await state.masks([])
                    if not mask[token >> 3] >> (token & 7) & 1:
                        return False
                    state.advance(token)
                return True
            finally:
                state.close()

        return self._runner.run(walk())


def read(shape, text, cuts=()):
    """The thought, the text, the calls and why it ended."""
    reply = Reply(None, shape)
    events = [event for start, stop in pairwise([0, *cuts, None]) for event in reply.read(text[start:stop], None)]
    *events, finish = events + reply.read("", "eos_token")
    thought, said = ("".join(each.text for each in events if isinstance(each, kind)) for kind in (Reasoning, Text))
    calls = [
        (call.name, "".join(each.text for each in events if isinstance(each, Arguments) and each.index == call.index))
        for call in events
        if isinstance(call, CallStart)
    ]
    if finish.reason == "tool_calls":
        calls = [(name, json.loads(arguments)) for name, arguments in calls]
    return thought, said, calls, finish.reason


def read_however_cut(shape, text):
    whole = read(shape, text)
    for cuts in (range(len(text)), *([cut] for cut in range(len(text)))):
        assert read(shape, text, cuts) == whole, cuts
    return whole
