"""Every kind of cache comes back from the host, the disk and a prefill engine, bit for bit.

These run on a GPU, where there is one.
"""

from functools import cache

import pytest
import torch

from rorqual.errors import ConfigError
from tests.cache_kinds import CONTEXT, KINDS, PROMPTS
from tests.local import LocalEngine, fixed_tree
from tests.models.v4 import SAMPLED, SMALL
from tests.split.fleet import OVER_TCP

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = PROMPTS[0]
QUICK = ("v41", "gqa-fp8")


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    folder = cache(lambda model: model(tmp_path_factory.mktemp("kind") / "model"))

    def engine(name, **options):
        kind = KINDS[name]
        options |= SMALL | fixed_tree(None if kind.dense else "2/1/3")
        options |= {"kv_cache_dtype": kind.cache_dtype, "context_length": CONTEXT}
        return LocalEngine(folder(kind.model), device=DEVICE, **options)

    return engine


def said(engine, **more):
    reply = engine.generate(PROMPT, 6, **SAMPLED, **more)
    return reply.tokens, reply.logprobs, reply.verify_steps


def wipe(engine):
    """All but each plane's null page."""
    engine.scheduler.groups[0].pool.flush()
    for plane, tensor in engine.runner.state.cache.planes.items():
        tensor[:, engine.runner.capacity.page_size // plane.stride :].view(torch.uint8).fill_(0xFF)


def whole_pages(engine):
    """In tokens."""
    page = engine.runner.capacity.page_size
    return (len(PROMPT) - 1) // page * page


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in KINDS]
)
def test_host_and_disk_give_what_the_device_gives(engine_of, name, tmp_path):
    engine = engine_of(
        name,
        enable_hierarchical_cache=True,
        hicache_storage_backend="file",
        hicache_storage_path=str(tmp_path),
        hicache_storage_min_tokens=1,
        hicache_storage_timeout=60,
    )
    engine.generate(PROMPT, 0)
    resident, whole = said(engine), whole_pages(engine)
    wipe(engine)
    assert said(engine) == resident
    wipe(engine)
    assert engine.scheduler.flush_cache()
    assert said(engine) == resident
    [stats] = engine.scheduler.stats()
    assert (stats.host_hit_tokens_total, stats.storage_hit_tokens_total) == (2 * whole, whole)


def test_a_tier_too_small_for_one_window_is_refused(engine_of):
    with pytest.raises(ConfigError, match="one page and its windows"):
        engine_of("v41", enable_hierarchical_cache=True, hicache_ratio=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_decode_engine_gives_what_the_prefill_engine_would(engine_of, name, monkeypatch):
    pytest.importorskip("nixl_cu13")
    for variable, value in OVER_TCP.items():
        monkeypatch.setenv(variable, value)
    prefill, decode = (engine_of(name, disaggregation_mode=mode) for mode in ("prefill", "decode"))
    wipe(decode)
    offer = prefill.generate(PROMPT, 0, exports=True).offer
    assert said(decode, offer=offer) == said(prefill)
    [stats] = decode.scheduler.stats()
    assert stats.received_tokens_total == stats.host_hit_tokens_total == whole_pages(decode)
