"""Each real checkpoint through a server at its default settings, against transformers.

A class for each checkpoint takes the tests of what it was trained to do. They share one server, which starts after
transformers is done, so only one copy of a model is in memory at a time.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.real import apis, tasks
from tests.real.apis import Question
from tests.real.calls import calls_in
from tests.real.checkpoint import Checkpoint
from tests.support.server import Server

TIMEOUT_S = 3600
pytestmark = [pytest.mark.real, pytest.mark.timeout(TIMEOUT_S)]

HTTP_APIS = (apis.chat, apis.responses, apis.messages)
SCORED_TOKENS = 150
NEW_TOKENS = 16
MIXED_TEXT = """The ferry left at dawn, and by noon the island was a grey line behind it.
def mean(values: list[float]) -> float:
    return sum(values) / len(values)
Sales fell 8.4% to $1,276,530 in 2021, and 19 * 21 = 399.
Der Hafen öffnet morgen früh. Il pleut sur la côte. Вода холодная. 明天有大风。
{"id": 512, "tags": ["red", "blue"], "open": false}
Tides rise and fall twice a day because the moon pulls harder on the near side of the earth than on the far side, and
they are highest when the sun, the moon and the earth stand in one line, as they do at new moon and at full moon."""
AWKWARD_TEXTS = [
    " leading, double  and trailing spaces ",
    "\n\n\ttabs\r\nand        indents\n",
    "é e\u0301 ﬁ Ａ İ ß \u00a0\u200b\ufeff\x00\x7f",
    "👩‍👩‍👧 🇳🇴 𝔘 مرحبا नमस्ते 你好",
    "1234567890 3.14159 I'LL don't",
    "<|endoftext|><|im_end|> <|end_of_text|><think><tool_call>",
]


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "return_token_ids": True, **fields}
    return server.call("/v1/completions", body)["choices"][0]


def score(server, ids):
    return complete(server, ids, max_tokens=0, echo=True, logprobs=0)["logprobs"]["token_logprobs"][1:]


class Text:
    checkpoint: Checkpoint
    bound = 0.02
    share_within_bound = 1.0
    ends_by_itself = True

    def prompts_to_finish(self):
        texts = ["Thanks for reading, and see you next week!\n", "Copyright 2016. All rights reserved.", "One, two,"]
        return [self.checkpoint.tokenizer.encode(text) for text in texts]

    def ask_transformers(self):
        ids = self.checkpoint.tokenizer.encode(MIXED_TEXT)[:SCORED_TOKENS]
        # A first token has activations that are thousands of times the others, so twenty more are scored.
        scored = {"text": [ids], "first tokens": [ids[start : start + 2] for start in range(1, 120, 6)]}
        return {
            **{name: (rows, self.checkpoint.logprobs(rows)) for name, rows in scored.items()},
            "finished": self.checkpoint.generate(self.prompts_to_finish(), NEW_TOKENS),
        }

    @pytest.fixture(scope="class")
    @classmethod
    def theirs(cls):
        return cls().ask_transformers()

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, theirs):
        with Server(cls.checkpoint.name, "--grpc-port", 0) as server:
            server.timeout_s = TIMEOUT_S
            yield server

    def test_awkward_text_has_the_same_ids(self, server):
        for text in AWKWARD_TEXTS:
            ids = [token["id"] for token in server.call("/tokenize", {"inputs": text})]
            assert ids == self.checkpoint.tokenizer.encode(text), text

    @pytest.mark.parametrize("scored", ["text", "first tokens"])
    def test_logprobs_are_close_to_float32(self, server, theirs, scored):
        rows, logprobs = theirs[scored]
        with ThreadPoolExecutor(len(rows)) as pool:
            ours = torch.tensor(list(pool.map(lambda ids: score(server, ids), rows))).flatten()
        errors = (ours - torch.tensor(logprobs)).abs()
        print(f"logprob error: worst {errors.max():.4f}, 90th percentile {errors.quantile(0.9):.4f}")
        assert errors.quantile(self.share_within_bound) <= self.bound

    def test_it_stops_at_the_same_token(self, server, theirs):
        ended = [len(ids) < NEW_TOKENS for ids in theirs["finished"]]
        assert any(ended) == self.ends_by_itself and not all(ended)
        for prompt, ids, by_itself in zip(self.prompts_to_finish(), theirs["finished"], ended, strict=True):
            choice = complete(server, prompt, max_tokens=NEW_TOKENS)
            assert (choice["token_ids"], choice["finish_reason"]) == (ids, "stop" if by_itself else "length")


class Chat(Text):
    def prompts_to_finish(self):
        texts = ["What is the capital of Italy? Answer in one word.", "Count from 1 to 30, with commas."]
        return [self.checkpoint.prompt_ids(Question(tasks.messages(text))) for text in texts]

    def check_prompt(self, server, question):
        body = {"messages": question.messages, "tools": question.tools, **question.template_fields}
        ids = [token["id"] for token in server.call("/chat_tokenize", body)["tokenize_response"]]
        assert ids == self.checkpoint.prompt_ids(question)

    @pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief.\n"}]], ids=["default", "system"])
    def test_a_chat_has_the_same_ids(self, server, system):
        texts = AWKWARD_TEXTS[:5]  # the last spells control tokens, which only a template may write
        turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        self.check_prompt(server, Question(system + turns))


class Tools(Chat):
    task_names = tuple(tasks.TASKS)
    thinking = ()  # the tasks that ask for a thought

    def questions(self):
        return {
            name: Question(tasks.messages(tasks.TASKS[name]), tasks.TOOLS, think=name in self.thinking)
            for name in self.task_names
        }

    def ask_transformers(self):
        return super().ask_transformers() | {"answers": self.checkpoint.answer(self.questions())}

    @pytest.fixture(scope="class")
    @classmethod
    def replies(cls, server):
        questions = cls().questions()
        with ThreadPoolExecutor(len(questions)) as pool:
            return dict(zip(questions, pool.map(lambda each: apis.chat(server, each), questions.values()), strict=True))

    def test_a_chat_with_tools_has_the_same_ids(self, server):
        for question in self.questions().values():
            self.check_prompt(server, question)

    def test_each_api_returns_the_calls(self, server, theirs):
        calls = calls_in(theirs["answers"]["two calls"])
        assert calls
        for way, reply in apis.ask_each(server, self.questions()["two calls"], HTTP_APIS).items():
            assert (reply.thought, reply.text, reply.calls) == ("", "", calls), way

    def test_every_call_under_transformers_is_a_parsed_call(self, replies, theirs):
        expected = {name: calls_in(text) for name, text in theirs["answers"].items() if name not in self.thinking}
        offered = {tool["function"]["name"] for tool in tasks.TOOLS}
        # A model may make up a tool, as SmolLM3 does when told to use none. Here the grammar rules that out.
        made_up = [name for name, calls in expected.items() if any(tool not in offered for tool, _ in calls)]
        for name in made_up:
            assert all(tool in offered for tool, _ in replies[name].calls)
            del expected[name]
        print(f"{sum(map(len, expected.values()))} calls in {sum(map(bool, expected.values()))} tasks")
        print("made up a tool:", {name: replies[name] for name in made_up})
        assert {name: replies[name].calls for name in expected} == expected


class Thoughts(Tools):
    thinking = tasks.THINKING

    def test_only_the_tasks_that_ask_have_a_thought(self, replies):
        for name, reply in replies.items():
            assert bool(reply.thought) == (name in self.thinking), name
            assert "think>" not in reply.text, name
        assert all(replies[name].calls for name in self.thinking)

    def test_the_same_thought_leads_to_the_same_calls(self, server, theirs):
        """Over hundreds of tokens bfloat16 takes another turn at some near tie, so the server continues its thought."""
        for name in self.thinking:
            thought, tag, answer = theirs["answers"][name].partition("</think>")
            turns = [*tasks.messages(tasks.TASKS[name]), {"role": "assistant", "content": thought + tag}]
            question = Question(turns, tasks.TOOLS, think=True)
            reply = apis.chat(server, question, continue_final_message=True, add_generation_prompt=False)
            assert reply.calls == calls_in(answer) != [], name

    def test_each_api_returns_the_thought_apart(self, server):
        question = Question(tasks.messages("What is 2 + 3?"), think=True)
        with ThreadPoolExecutor(1) as pool:
            raw = pool.submit(complete, server, self.checkpoint.prompt_ids(question), max_tokens=question.max_tokens)
            replies = apis.ask_each(server, question, (*HTTP_APIS, apis.grpc))
        text = self.checkpoint.tokenizer.decode(raw.result()["token_ids"][:-1])
        thought, answer = (part.strip() for part in text.removeprefix("<think>").split("</think>"))
        assert thought and "5" in answer
        for way, reply in replies.items():
            assert (reply.thought.strip(), reply.text.strip()) == (thought, answer), way


class TestPythia(Text):
    checkpoint = Checkpoint("EleutherAI/pythia-70m")
    bound = 0.15  # its attention scores are in the tens of thousands, where float32 itself is coarse
    ends_by_itself = False  # under transformers it writes no end-of-text token, even after eleven examples


class TestGpt2(Text):
    checkpoint = Checkpoint("openai-community/gpt2")


class TestSmolLM2Small(Chat):
    checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")


class TestSmolLM2Medium(Chat):
    checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-360M-Instruct")


class TestSmolLM2Large(Chat):
    checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-1.7B-Instruct", "bfloat16")


class TestGranite3(Tools):
    checkpoint = Checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct")
    task_names = ("one string", "two calls", "accents", "a list")  # in harder ones it mixes up the tools' parameters
    bound, share_within_bound = 0.006, 0.9  # a near tie in the router picks another expert


class TestGranite4(Tools):
    checkpoint = Checkpoint("ibm-granite/granite-4.0-350m")


class TestSmolLM3(Thoughts):
    checkpoint = Checkpoint("HuggingFaceTB/SmolLM3-3B", "bfloat16")
