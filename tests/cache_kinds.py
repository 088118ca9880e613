"""A small model for each kind of KV cache, and requests of token ids that suit them all."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.data import POCKET
from tests.models import sparse, v4
from tests.serving import HTTP, serve
from tests.test_combinations import in_common

VOCABULARY, CONTEXT, TOKENS = v4.VOCABULARY, 384, 24
# Some share a prefix, and one outgrows a page of V4's.
PROMPTS = [v4.TEXT[:270], v4.TEXT[:135] + [7] * 5, v4.TEXT[100:207], v4.TEXT[7:40]]
# At this temperature a random draft often agrees with the target, since they share their noise.
SAMPLING = {"temperature": 2, "sampling_seed": 5, "max_new_tokens": TOKENS, "ignore_eos": True}
_SCORED = list(range(4, VOCABULARY, 8))


def _gqa(folder):
    from tests.models.test_families import random_model  # which imports transformers

    random_model("qwen2", folder, hidden_size=256, max_position_embeddings=CONTEXT)
    return folder


class Kind(NamedTuple):
    model: Callable[[Path], Path]  # writes it into a new folder
    fp8: bool = False
    dense: bool = False  # it has no experts and no draft

    @property
    def cache_dtype(self):
        return "fp8_e4m3" if self.fp8 else "auto"

    def flags(self, folder):
        flags = ["--model-path", self.model(folder), "--skip-tokenizer-init", "--device", "cpu"]
        return [*flags, "--context-length", CONTEXT, "--kv-cache-dtype", self.cache_dtype]


_WIDE = {
    "mla": Kind(lambda folder: POCKET),
    "gqa": Kind(_gqa, dense=True),
    **{
        name: Kind(partial(sparse.sparse_pocket, name, topk=sparse.TOPK))
        for name in sparse.FAMILIES
    },
    **{name: Kind(partial(v4.write_checkpoint, name)) for name in ("v4", "v41")},
}
KINDS = _WIDE | {f"{name}-fp8": kind._replace(fp8=True) for name, kind in _WIDE.items()}


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[list[float]]  # of `_SCORED`, at each position

    @classmethod
    def of(cls, reply):
        scored = reply["meta_info"]["output_token_ids_logprobs"]
        return cls(reply["output_ids"], [[entry[0] for entry in each] for each in scored])

    def check(self, expected, kind):
        """Rounding to FP8 magnifies float32's noise, and a reply may part ways at a near tie."""
        assert len(self.tokens) == len(expected.tokens)
        assert kind.fp8 or self.tokens == expected.tokens
        alike = in_common(self.tokens, expected.tokens) + 1  # positions with the same past
        error = np.abs(np.subtract(self.logprobs, expected.logprobs))[:alike]
        assert error.mean() < 0.1 if kind.fp8 else error.max() < 2e-3, error.max(1)


def body_of(prompt):
    scoring = {"return_logprob": True, "token_ids_logprob": _SCORED}
    return {"input_ids": prompt, "sampling_params": SAMPLING, **scoring}


def ask(server, prompts, **more):
    response = HTTP.post(f"{server.url}/generate", json=body_of(prompts) | more)
    assert response.status_code == 200, response.text
    return list(map(Answer.of, response.json()))


def plain_answers(*flags):
    """Each prompt with its answer, from a server that caches and drafts nothing.

    The last prompt is a second turn, so it needs pages that a decode wrote.
    """
    with serve(*flags, "--disable-radix-cache", "--speculative-algorithm", "NONE") as server:
        answers = ask(server, PROMPTS)
        second_turn = PROMPTS[2] + answers[2].tokens + [9, 9]
        return list(zip([*PROMPTS, second_turn], answers + ask(server, [second_turn])))
