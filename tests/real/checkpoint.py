"""A real checkpoint, fetched by name, and what transformers makes of it."""

import datetime
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests.real import oracle
from tests.real.apis import DATE


@dataclass
class Checkpoint:
    name: str
    dtype: str = "float32"  # of `generate`, for which the larger models take bfloat16

    @cached_property
    def folder(self):
        files = ["*.json", "*.jinja", "merges.txt", "model*.safetensors"]
        return snapshot_download(self.name, allow_patterns=files, ignore_patterns=["*/*"])

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.folder)

    def prompt_ids(self, question):
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime.datetime.fromisoformat(DATE)
            return self.tokenizer.apply_chat_template(
                question.messages,
                tools=list(question.tools) or None,
                add_generation_prompt=True,
                enable_thinking=question.think,
                return_dict=False,
            )

    def logprobs(self, rows):
        return oracle.logprobs(self.folder, rows)

    def generate(self, prompts, max_new_tokens):
        return oracle.generate(self.folder, self.dtype, prompts, max_new_tokens)

    def answer(self, questions):
        """The raw text of each reply, by the name of its question. Those that think are a batch of their own."""
        answers = {}
        for think in {question.think for question in questions.values()}:
            batch = {name: question for name, question in questions.items() if question.think == think}
            limit = max(question.max_tokens for question in batch.values())
            rows = self.generate([self.prompt_ids(question) for question in batch.values()], limit)
            assert all(len(row) < limit for row in rows), "a reply was cut short"
            answers |= {name: self.tokenizer.decode(row[:-1]) for name, row in zip(batch, rows, strict=True)}
        return answers
