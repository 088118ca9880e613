"""DeepSeek-V4 and V4.1 in one process: against other implementations, and against themselves."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from rorqual.config.attention import attention_shape
from rorqual.config.cache import CacheFormat
from rorqual.config.deployment import Deployment
from rorqual.config.model import ModelConfig
from rorqual.config.options import Config
from rorqual.errors import ConfigError
from rorqual.models.loading.engram import fold_ids
from rorqual.ops.batch import Chunks, ForwardBatch, Span
from rorqual.ops.engram.hashing import NgramHasher
from rorqual.ops.interface import Ops
from rorqual.protocol.request import LogprobQuery
from tests.data import FIXTURES
from tests.local import LocalEngine, fixed_tree, pad_as_graphs_do
from tests.models.test_sparse import assert_same
from tests.models.v4 import (
    ANCHORS,
    ORACLES,
    PROMPTS,
    SAMPLED,
    SMALL,
    TEXT,
    TIGHT,
    TOKENS,
    VOCABULARY,
)

EXPECTED = load_file(ORACLES / "logits.safetensors")
EVERY_TOKEN = tuple(range(VOCABULARY))

both = pytest.mark.parametrize("family", ["v41", "v4"])


def distributions(entries):
    return torch.tensor([entry.asked for entry in entries])


def errors(engine, oracle, length=None):
    """At each position of TEXT, the worst logprob's."""
    query = LogprobQuery(token_ids=EVERY_TOKEN, prompt_from=1)
    reply = engine.generate(TEXT[:length], 1, logprobs=query)
    ours = distributions(reply.prompt_logprobs + reply.logprobs)
    return (ours - EXPECTED[oracle][:length].log_softmax(1)).abs().amax(1)


@both
@pytest.mark.parametrize("chunk", [pytest.param(512, marks=pytest.mark.slow), 37])
def test_logits_are_the_oracle_s_in_one_pass_and_in_chunks(v4_engines, family, chunk):
    options = {"disable_radix_cache": True} if chunk == 512 else {"chunked_prefill_size": chunk}
    assert errors(v4_engines(family, **options), family).max() < 2e-4


def test_the_cache_is_rounded_as_the_oracle_rounds_it(v4_engines):
    """Sooner or later a value near a tie rounds the other way, and the two then drift apart."""
    engine = v4_engines("v41", kv_cache_dtype="fp8_e4m3")
    rounded, unrounded = (errors(engine, oracle, 40) for oracle in ("v41-rounded", "v41"))
    assert rounded.median() < 1e-3 and unrounded.median() > 0.1


def check_hit(engine, family, length):
    """A request for so much of TEXT reuses every whole page, and ends as one full pass does."""
    page = engine.runner.capacity.page_size
    reply = engine.generate(TEXT[:length], 1, logprobs=LogprobQuery(token_ids=EVERY_TOKEN))
    assert reply.cached_tokens == (length - 1) // page * page
    expected = EXPECTED[family][length - 1].log_softmax(0)
    assert torch.allclose(distributions(reply.logprobs)[0], expected, atol=2e-4), length


@both
def test_a_prefix_hit_near_a_group_s_edge_equals_one_full_pass(v4_engines, family):
    engine = v4_engines(family, chunked_prefill_size=37)
    engine.generate(TEXT, 1)
    for length in [*range(127, 138), 255, 256, 257, 258]:
        check_hit(engine, family, length)


@pytest.mark.slow
@pytest.mark.parametrize("family, page", [("v41", 8), ("v4", 128)])
def test_a_prefix_hit_at_every_offset_in_a_group_equals_one_full_pass(v4_folders, family, page):
    """Before each, another request has parted from TEXT at that offset, and decoded."""
    engine = LocalEngine(v4_folders(family), **SMALL, **fixed_tree(None), page_size=page)
    engine.poison_cache()
    for shared in range(128, 257):
        engine.generate([*TEXT[:shared], (TEXT[shared] + 1) % VOCABULARY], 2, **SAMPLED)
        check_hit(engine, family, shared + 1)


@pytest.mark.slow
@both
def test_chunks_may_end_at_every_offset_in_a_group(v4_engines, family):
    assert errors(v4_engines(family, chunked_prefill_size=1), family, 140).max() < 2e-4


def check_decoding(engine, prompt, reply):
    query = LogprobQuery(prompt_from=len(prompt))
    scored = engine.generate(prompt + reply.tokens, 0, **SAMPLED | {"logprobs": query})
    expected = [entry.logprob for entry in scored.prompt_logprobs]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=2e-4)


def test_decoding_equals_one_full_pass(v4_engines, v4_plain):
    for prompt, reply in zip(PROMPTS[:2], v4_plain("v41")):
        check_decoding(v4_engines("v41", disable_radix_cache=True), prompt, reply)


@pytest.mark.slow
@both
def test_decoding_through_a_whole_group_equals_one_full_pass(v4_engines, family):
    engine = v4_engines(family, disable_radix_cache=True)
    check_decoding(engine, TEXT[:125], engine.generate(TEXT[:125], 135, **SAMPLED))


@pytest.mark.parametrize(
    "family, shape",
    [
        ("v41", "5/1/6"),
        pytest.param("v4", "3/1/4", marks=pytest.mark.slow),
        pytest.param("v4", "9/2/12", marks=pytest.mark.slow),
        pytest.param("v4-repack", "2/1/3", marks=pytest.mark.slow),
    ],
)
def test_drafts_chunks_and_preemption_change_nothing(v4_folders, v4_plain, family, shape):
    tight = TIGHT | {"chunked_prefill_size": 100}
    engine = pad_as_graphs_do(LocalEngine(v4_folders(family), **SMALL | tight, **fixed_tree(shape)))
    engine.poison_cache()
    replies = [engine.generate(PROMPTS[0], TOKENS, **SAMPLED)]
    replies += engine.finish([engine.submit(prompt, TOKENS, **SAMPLED) for prompt in PROMPTS[1:]])
    assert_same(replies, v4_plain(family))
    assert any(reply.preemptions for reply in replies)
    steps = sum(reply.verify_steps for reply in replies) / len(replies)
    assert TOKENS / engine.deployment.tree.nodes + 1 < steps < 0.8 * TOKENS


@both
def test_drafts_are_the_oracle_s(v4_folders, family):
    class Recording(Ops):
        def propose(self, logits, *arguments):
            drafted.append(logits[0].clone())
            return super().propose(logits, *arguments)

    drafted, fixed = [], {"disable_adaptive_speculation": True, "chunked_prefill_size": 100}
    engine = LocalEngine(v4_folders(family), ops=Recording(), **SMALL, **fixed)
    engine.poison_cache()
    for anchor, expected in zip(ANCHORS, EXPECTED[f"{family}-drafts"]):
        drafted.clear()
        forced = {"logit_bias": {TEXT[anchor]: 100}, "stop_token_ids": frozenset()}
        reply = engine.generate(TEXT[:anchor], 2, **forced)
        assert torch.allclose(torch.stack(drafted[: len(expected)]), expected, atol=2e-4)
    assert reply.cached_tokens >= 128


@pytest.mark.slow
@both
def test_deterministic_inference_gives_the_same_bits_with_drafts_and_neighbours(v4_folders, family):
    options = SMALL | {"enable_deterministic_inference": True, "kv_cache_dtype": "fp8_e4m3"}
    alone = LocalEngine(v4_folders(family), **options, **fixed_tree(None), context_length=160)
    options |= fixed_tree("3/1/4") | {"chunked_prefill_size": 25, "context_length": 160}
    engine = LocalEngine(v4_folders(family), **options)
    _, reply = engine.finish([engine.submit(PROMPTS[1][cut:], 16, **SAMPLED) for cut in (99, 0)])
    assert reply.logprobs == alone.generate(PROMPTS[1], 16, **SAMPLED).logprobs


@both
def test_in_bfloat16_experts_stay_at_four_bits_and_logits_stay_close(v4_engines, family):
    engine = v4_engines(family, dtype="bfloat16", chunked_prefill_size=128)
    stack = engine.runner.model.layers[0].experts.routed.experts.down
    assert stack.weight.nbytes + stack.scale.nbytes == 6 * 128 * 256 * 17 // 32
    # The cache's rounding alone moves these by about 0.4, and unrelated logits are off by about 3.
    assert errors(engine, family, 24).median() < 0.6


def test_engram_s_rows_are_those_of_the_vectors():
    vectors = json.loads((ORACLES / "engram-hashes.json").read_text())
    config = ModelConfig.load(FIXTURES / "models" / "DeepSeek-V4.1-Flash")
    tokens, folded = torch.tensor(vectors["token_ids"]), torch.arange(config.vocab_size).int()
    folded[tokens] = torch.tensor(vectors["compressed_ids"]).int()
    hasher = NgramHasher.of(config.v4, folded)
    assert hasher.primes.flatten(1).tolist() == list(vectors["primes"].values())
    assert hasher.multipliers.tolist() == list(vectors["multipliers"].values())

    history, table, rows = torch.zeros(16, 1).int(), torch.ones(2, 1).int(), []
    for start, stop in ((0, 2), (2, 5)):
        positions, chunks = (
            torch.arange(start, stop).int(),
            Chunks((Span(1, start, stop - start),), table.device),
        )
        batch = ForwardBatch(
            positions, positions, table, 8, None, chunks, (), None, window_tables=(table,)
        )
        rows.append(hasher.rows(tokens[start:stop], history, batch.places))
    by_table = torch.cat(rows).unflatten(1, (2, -1)).transpose(0, 1)
    assert by_table.tolist() == list(vectors["rows"].values())


def test_engram_s_rows_are_asked_for_before_the_experts_of_the_layer_before(v4_folders):
    class Recording(Ops):
        def __getattribute__(self, name):
            if name in ("engram_lookup", "moe", "engram_update"):
                called.append(name)
            return super().__getattribute__(name)

    called = []
    engine = LocalEngine(v4_folders("v41"), ops=Recording(), **SMALL, **fixed_tree(None))
    called.clear()
    engine.generate(TEXT[:3], 1)
    assert called == ["engram_lookup", "moe", "engram_update", "moe"] * 2 + ["moe"] * 3


def test_tokens_fold_by_case_accents_and_space():
    words = [
        "The",
        " the\n",
        "thé",
        " ",
        "\t\r\n",
        "a  b",
        "A b",
        "\u0301",
        "\u0300",
        "\ufffdA",
        "\ufffda",
    ]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "The"))
    assert fold_ids(tokenizer) == [0, 0, 0, 1, 1, 2, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("name, size", [("V4.1-Flash", 890), ("V4-Flash", 3515), ("V4-Pro", 5032)])
def test_the_cache_s_size_follows_from_the_config(name, size):
    config = ModelConfig.load(FIXTURES / "models" / f"DeepSeek-{name}")
    assert attention_shape(config).cache_spec(CacheFormat()).token_bytes == size


def resolve(folder, **options):
    return Deployment.resolve(Config.of(model_path=str(folder), **options))


def test_a_tree_is_served_as_a_chain_with_a_notice(v4_folders, caplog):
    assert str(resolve(v4_folders("v41")).tree) == "5/1/6" and not caplog.text
    assert str(resolve(v4_folders("v41"), **fixed_tree("3/4/8")).tree) == "3/1/4"
    assert "drafts chains of at most 5" in caplog.text


@pytest.mark.parametrize(
    "options, message",
    [
        ({"page_size": 64}, "--page-size must be a multiple of 128"),
        ({"dtype": "float16"}, "--dtype float16"),
        ({"kv_cache_dtype": "bf16"}, "--kv-cache-dtype bf16"),
        ({"tp_size": 4}, "2 output groups"),
        ({"speculative_algorithm": "DSPARK"}, "DSpark head"),
        ({"speculative_draft_model_path": "elsewhere"}, "--speculative-draft-model-path"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(v4_folders, options, message):
    with pytest.raises(ConfigError, match=message):
        resolve(v4_folders("v4"), **options)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"hc_mult": 2}, "hc_mult"),
        ({"compress_ratios": [0, 2, 2]}, "a ratio for each layer"),
        ({"compress_ratios": [0, 4, 4, 4, 1, 1, 1, 0]}, "compress_ratios with 4"),
        ({"kv_source_layer_ids": [1, 3]}, "gives layer 4 no source"),
        ({"index_source_layer_ids": [1, 4]}, "layer 3 must be in index_source_layer_ids"),
        ({"candidate_source_layer_id": 3}, "layer 4 reads other entries"),
        ({"engram_layer_ids": [1, 7]}, "engram_layer_ids names a layer past"),
        ({"engram_num_embeddings": [695, 900]}, r"must hold layers.1.engram.embed.weight"),
        ({"engram_vocab_size": 200}, "engram_num_embeddings must be at least"),
        ({"engram_compressed_vocab_size": 33}, "folds to 32 tokens"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(v4_folders, tmp_path, changes, message):
    config = json.loads((v4_folders("v41") / "config.json").read_text())
    config["text_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).symlink_to(v4_folders("v41") / name)
    with pytest.raises(ConfigError, match=message):
        LocalEngine(tmp_path, **SMALL)


def test_a_routing_table_that_names_no_expert_is_refused(v4_folders, tmp_path):
    tensors = load_file(v4_folders("v4") / "model.safetensors")
    tensors["layers.0.ffn.gate.tid2eid"][40, 1] = 6
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to(v4_folders("v4") / "config.json")
    with pytest.raises(ConfigError, match="tid2eid must hold numbers from 0 to 5"):
        LocalEngine(tmp_path, **SMALL)
