"""Real pages from one engine's host tier to another's, over NIXL, on a GPU if there is one."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from rorqual.errors import ConfigError
from rorqual.protocol.offer import Offer
from rorqual.protocol.plan import StoreJob
from rorqual.protocol.request import LogprobQuery
from rorqual.stores.jobs import Reader
from rorqual.stores.remote import Export, OfferedPages
from tests.data import GOLDEN
from tests.local import LocalEngine, fixed_tree
from tests.serving import eventually
from tests.split.fleet import OVER_TCP

pytest.importorskip("nixl_cu13")

SMALL = {
    "device": "cuda" if torch.cuda.is_available() else "cpu",
    "max_total_tokens": 512,
    "max_running_requests": 4,
    "page_size": 16,
    "context_length": 256,
    "hicache_ratio": 1,
}
PROMPT = GOLDEN["few-shot-0"]["prompt_token_ids"][:150]
ASKED = {"logprobs": LogprobQuery(), "temperature": 1.0, "seed": 3, "stop_token_ids": frozenset()}


@pytest.fixture(scope="module", autouse=True)
def over_tcp():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OVER_TCP.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def shared():
    options = SMALL | fixed_tree("2/2/4")
    return [LocalEngine(disaggregation_mode=mode, **options) for mode in ("prefill", "decode")]


@pytest.fixture
def pair(shared):
    for engine in shared:
        assert engine.scheduler.flush_cache()
    shared[1].runner.host_cache.receiver._warn._said_at = -1e9
    return shared


def offered(engine, prompt=PROMPT, **options):
    return engine.generate(prompt, 0, exports=True, **options).offer


def received(engine, offer, prompt=PROMPT, **options):
    """The reply, and how many tokens were read for it."""
    before = engine.scheduler.stats()[0].received_tokens_total
    reply = engine.generate(prompt, 8, offer=offer, **ASKED, **options)
    index = engine.scheduler.groups[0].rows.host.index
    assert index.available == index.total
    return reply, engine.scheduler.stats()[0].received_tokens_total - before


def test_pages_give_what_they_give_where_they_were_computed(pair):
    prefill, decode = pair
    offer = offered(prefill)
    for plane in decode.runner.state.cache.planes.values():
        plane[:, decode.runner.capacity.page_size :].view(torch.uint8).fill_(0xFF)
    reply, tokens = received(decode, offer)
    expected = prefill.generate(PROMPT, 8, **ASKED)
    assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)
    assert reply.verify_steps == expected.verify_steps  # so the draft's entries came too
    assert (tokens, reply.cached_tokens) == (144, 0)


def test_pages_as_large_as_r1s_cross_in_several_parts():
    theirs = np.random.default_rng(0).integers(256, size=(20, 62 * 64 * 1152), dtype=np.uint8)
    ours, order = np.zeros_like(theirs), list(range(19, -1, -1))
    export = Export("scope", theirs, np.zeros(20, np.int64))
    offer = Offer([export.exporter], {bytes([slot]): slot for slot in order}, 0, 0)
    reader = Reader("a test", OfferedPages("scope", ours.shape[1]), ours, 64, timeout=60)
    reader.start(StoreJob(7, np.arange(20, dtype=np.int32), list(offer.slots), offer))
    assert eventually(reader.finished) == {7: 20} and np.array_equal(ours, theirs[order])


def test_only_what_is_lacking_is_read_and_hits_are_the_prefill_servers(pair):
    prefill, decode = pair
    received(decode, offered(prefill, PROMPT[:70]), PROMPT[:70])
    reply, tokens = received(decode, offered(prefill))
    assert (tokens, reply.cached_tokens) == (144 - 64, 64)


def test_choices_share_one_read(pair):
    prefill, decode = pair
    offer, before = offered(prefill), decode.scheduler.stats()[0].received_tokens_total
    decode.finish([decode.submit(PROMPT, 2, offer=offer) for _ in range(3)])
    assert decode.scheduler.stats()[0].received_tokens_total - before == 144


def test_a_bad_offer_does_not_spoil_another_requests_good_one(pair):
    prefill, decode = pair
    offer, before = offered(prefill), decode.scheduler.stats()[0].received_tokens_total
    offers = [replace(offer, exporters=[]), offer]
    decode.finish([decode.submit(PROMPT, 2, offer=each) for each in offers])
    assert decode.scheduler.stats()[0].received_tokens_total - before == 144


def test_pages_that_were_overwritten_since_the_offer_are_not_used(pair, caplog):
    prefill, decode = pair
    offer = offered(prefill)
    expected = prefill.generate(PROMPT, 8, **ASKED)
    for first in (5, 6):  # the tier has 32 slots, and evicts a prefix from its end
        offered(prefill, [first, *PROMPT, *PROMPT][:220])
    reply, tokens = received(decode, offer)
    assert (reply.tokens, tokens) == (expected.tokens, (32 - 2 * 13) * 16)
    assert "reused the pages" in caplog.text


@pytest.mark.parametrize(
    "change, warning",
    [
        ({"scope": "another model"}, "checkpoint"),
        ({"slots": 1}, "a slot that it does not have"),
        ({"slots_at": 4096}, "NOT_FOUND"),
        ({"agent": b"junk"}, "MISMATCH"),
    ],
)
def test_a_bad_offer_is_a_miss(pair, caplog, change, warning):
    prefill, decode = pair
    offer = offered(prefill)
    offer = replace(offer, exporters=[replace(offer.exporters[0], **change)])
    reply, tokens = received(decode, offer)
    assert (reply.tokens, tokens) == (prefill.generate(PROMPT, 8, **ASKED).tokens, 0)
    assert warning in caplog.text


def test_a_network_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "missing0")
    with pytest.raises(ConfigError, match="NIXL could not start"):
        LocalEngine(disaggregation_mode="decode", **SMALL)


def test_an_offer_for_another_prompt_or_salt_is_a_miss(pair):
    prefill, decode = pair
    assert received(decode, offered(prefill), cache_salt="other")[1] == 0
    assert received(decode, offered(prefill), [9, *PROMPT])[1] == 0
