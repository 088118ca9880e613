"""Small random models of each family against transformers."""

import json

import pytest
import torch
import transformers

from rorqual.protocol.request import LogprobQuery
from tests.local import LocalEngine

VOCAB = 99
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 1e4,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROUPED = {"q_lora_rank": 48, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 3.0}
# transformers fixes the latent norms' eps at 1e-6, where GLM's makers use the config's.
GLM = DEEPSEEK | {"q_lora_rank": 48, "rms_norm_eps": 1e-6}
# With few heads many scores are exactly 0, and implementations break such ties differently.
INDEXER = {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 8}
FAMILIES = {
    "llama": ("Llama", {"rope_parameters": LLAMA3, "attention_bias": True}),
    "llama-linear": (
        "Llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    ),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True, "attention_bias": True}),
    "qwen3": ("Qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "v2-lite": ("DeepseekV2", DEEPSEEK | {"q_lora_rank": None, "topk_method": "greedy"}),
    "v2": ("DeepseekV2", DEEPSEEK | GROUPED | {"topk_method": "group_limited_greedy"}),
    "v2-yarn": (
        "DeepseekV2",
        DEEPSEEK
        | {
            "q_lora_rank": None,
            "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "v3": (
        "DeepseekV3",
        DEEPSEEK | GROUPED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "kimi-k2": (
        "DeepseekV3",
        DEEPSEEK
        | {"n_routed_experts": 12, "n_group": 1, "topk_group": 1, "q_lora_rank": 48}
        | {"rope_parameters": YARN | {"beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm-lite": ("Glm4MoeLite", GLM),
    "v32": (
        "DeepseekV32",
        DEEPSEEK
        | GROUPED
        | INDEXER
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm-5": ("GlmMoeDsa", GLM | INDEXER),
    "glm-5.2": (
        "GlmMoeDsa",
        GLM | INDEXER | {"num_hidden_layers": 5, "index_topk_pattern": "FSSFS"},
    ),
}


def random_model(family, folder, **changes):
    name, fields = FAMILIES[family]
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**COMMON | fields | changes)
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval()
    for key, tensor in model.state_dict().items():
        tensor.normal_(1.0 if "norm" in key else 0.0, 0.15)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def check_logits(reference, folder):
    """Through chunked prefill and decoding, and then after a hit in the prefix cache."""
    prompt = torch.randint(VOCAB, (37,)).tolist()
    engine = LocalEngine(folder, skip_tokenizer_init=True, chunked_prefill_size=16, page_size=4)
    query = LogprobQuery(token_ids=tuple(range(VOCAB)), prompt_from=1)
    reply = engine.generate(
        prompt, 12, logprobs=query, repetition_penalty=1.5, stop_token_ids=frozenset()
    )

    tokens = torch.tensor([prompt + reply.tokens])
    logits = reference(tokens).logits[0, :-1]
    found = torch.tensor([entry.asked for entry in reply.prompt_logprobs + reply.logprobs])
    torch.testing.assert_close(found, logits.log_softmax(-1), atol=2e-4, rtol=0)
    penalise = transformers.RepetitionPenaltyLogitsProcessor(1.5)
    for end, token in enumerate(reply.tokens, len(prompt)):
        assert penalise(tokens[:, :end], logits[None, end - 1]).argmax() == token

    prompt += torch.randint(VOCAB, (9,)).tolist()
    reply = engine.generate(prompt, 1, logprobs=LogprobQuery(token_ids=query.token_ids))
    assert reply.cached_tokens >= 32
    expected = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(reply.logprobs[0].asked), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(family, tmp_path):
    check_logits(random_model(family, tmp_path), tmp_path)


@pytest.mark.parametrize("family, wrong", [("v32", True), ("glm-5", False)])
def test_the_other_family_s_rope_pairing_in_the_indexer_would_be_seen(family, wrong, tmp_path):
    reference, path = random_model(family, tmp_path), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"indexer_rope_interleave": wrong}))
    with pytest.raises(AssertionError, match="not close"):
        check_logits(reference, tmp_path)
