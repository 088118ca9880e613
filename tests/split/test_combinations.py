"""The tiers and the split, each with every other feature, against the plain server."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.golden import check_golden, total
from tests.serving import HTTP, serve, serve_nodes
from tests.split.pair import serve_pair
from tests.test_combinations import Case, check_close, check_equal, flags_of, run, run_plain

pytestmark = pytest.mark.slow

FP8 = ("--kv-cache-dtype", "fp8_e4m3", "--enable-deterministic-inference")
CROWDED = Case("single", "tree", "cached", "chunked", "tight")
TIERED = """
    single  tree      cached  chunked  tight
    tp      off       cached  whole    tight
    a2a     adaptive  cached  chunked  tight
    nodes   chain     cached  whole    tight
"""
SPLIT = """
    single    off       cached  chunked  tight
    tp        tree      cached  whole    roomy
    a2a       adaptive  cached  chunked  tight
    nodes     chain     cached  whole    roomy
    replicas  chain     cached  chunked  roomy
    single    tree      uncached  whole  roomy
"""


def each(table):
    cases = [Case(*line.split()) for line in table.strip().splitlines()]
    return pytest.mark.parametrize("case", cases, ids="-".join)


@pytest.fixture(scope="module")
def plain():
    return run_plain("cpu")


@contextlib.contextmanager
def head_of_nodes(*flags, **options):
    with serve_nodes(*flags, **options) as (head, _):
        yield head


def started_by(start, check):
    """`run`, on the server that `start` makes. `check` sees it last."""

    @contextlib.contextmanager
    def serving(case, device, *more):
        one = head_of_nodes if case.layout == "nodes" else serve
        with start(*flags_of(case, device), *more, start=one) as server:
            yield server
            check(server)

    return partial(run, serving=serving)


def tiered(folder):
    """The host tier is so small that requests often need the disk."""
    flags = (
        "--enable-hierarchical-cache --hicache-ratio 1.5 --hicache-storage-backend file "
        f"--hicache-storage-min-tokens 1 --hicache-storage-path {folder}"
    )

    def check(server):
        assert total(server, "host_hit_tokens_total")
        before = total(server, "storage_hit_tokens_total")
        HTTP.post(f"{server.url}/flush_cache?timeout=60").raise_for_status()
        check_golden(server, exact=False)
        assert total(server, "storage_hit_tokens_total") > before

    return started_by(lambda *more, start: start(*more, *flags.split()), check)


def split(_folder=None):
    pytest.importorskip("nixl_cu13")

    def check(server):
        assert total(server, "received_tokens_total")

    return started_by(serve_pair, check)


@each(TIERED)
def test_the_tiers_change_nothing(case, plain, tmp_path):
    for replies in tiered(tmp_path)(case, "cpu"):
        check_equal(replies, plain)


@each(SPLIT)
def test_the_split_changes_nothing(case, plain):
    for replies in split()(case, "cpu"):
        check_equal(replies, plain)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("feature", [tiered, split])
def test_each_is_close_to_the_plain_server_on_a_gpu(feature, tmp_path):
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(run_plain, "cuda")
        for replies in feature(tmp_path)(CROWDED, "cuda"):
            check_close(replies, plain.result())


def test_deterministic_inference_keeps_every_bit_across_the_split_and_its_host_tiers():
    plain = run_plain("cpu", *FP8)
    assert all(replies == plain for replies in split()(CROWDED, "cpu", *FP8, exact=False))
