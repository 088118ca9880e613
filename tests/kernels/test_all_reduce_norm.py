"""Ranks that really run at once: streams on a GPU, and else processes under the interpreter."""

import multiprocessing
import os

import pytest
import torch

from rorqual.ops.attention.checks import dequantised
from rorqual.ops.checks.trial import relative_error
from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.interface import Ops
from rorqual.ops.norm.all_reduce import Peers, all_reduce_add_norm
from rorqual.ops.norm.mailboxes import HEADER_BYTES, mailbox_bytes
from rorqual.ops.weights import Norm
from tests.kernels.conftest import interpreting


class Calls:
    """Each rank makes them all, and keeps what it gets."""

    def __init__(self, device, ranks, width, counts):
        torch.manual_seed(0)
        weights = RandomWeights(device, fp8=torch.float8_e4m3fn)
        self.norm, self.feeds = Norm(weights.normal(width), 1e-6), weights.linear(128, width)
        self.terms = [weights.normal(ranks + 1, count, width) for count in counts]
        self.results = [
            torch.zeros(ranks, 3, count, width, device=device).share_memory_() for count in counts
        ]
        self.boxes = torch.zeros(ranks, mailbox_bytes(ranks), dtype=torch.uint8, device=device)
        self.boxes[:, HEADER_BYTES:] = 0xFF  # NaN
        addresses = [box.data_ptr() for box in self.boxes.share_memory_()]
        self.addresses = torch.tensor(addresses, device=device)

    def make(self, rank):
        for terms, results in zip(self.terms, self.results):
            peers = Peers(self.addresses, rank)
            out, total = all_reduce_add_norm(terms[rank], terms[-1], self.norm, self.feeds, peers)
            for result, value in zip(results[rank], (total, out.values, dequantised(out))):
                result.copy_(value)

    def check(self):
        for terms, results in zip(self.terms, self.results):
            summed = sum(terms[:-1].float()).to(terms.dtype)
            normed, total = Ops().add_norm(summed, terms[-1], self.norm)
            assert torch.equal(results[0, 0], total.float())
            assert relative_error(results[0, 1], normed.values) < 0.01
            assert relative_error(results[0, 2], normed.values) < 0.04
            assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has the test below")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("ranks", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_processes_get_the_same_sum_and_its_norm(ranks):
    calls = Calls(torch.device("cpu"), ranks, 384, [1, 17, 3, 3])

    def run(rank):
        torch.set_num_threads(1)
        with interpreting():
            calls.make(rank)
        os._exit(0)

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run, args=(rank,), daemon=True) for rank in range(ranks)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(120)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    calls.check()


@pytest.mark.parametrize("ranks", [2, 4])
def test_streams_get_the_same_sum_and_its_norm_in_graphs(gpu, ranks):
    """Every rank's programs must fit the GPU together, which bounds the tokens."""
    calls = Calls(gpu, ranks, 7168, [1, 16, 17, 3, 64 // ranks + 1, 1, 1])
    streams, graphs = [torch.cuda.Stream() for _ in range(ranks)], []
    for rank, stream in enumerate(streams):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            calls.make(rank)
    for late in range(3 * ranks):
        for terms in calls.terms:
            terms.normal_()
        torch.cuda._sleep(1)  # loads its kernel, which cannot be done beside one that waits
        torch.cuda.synchronize()
        for rank, (stream, graph) in enumerate(zip(streams, graphs)):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000 * (rank == late % ranks))
                graph.replay()
        torch.cuda.synchronize()
        calls.check()
