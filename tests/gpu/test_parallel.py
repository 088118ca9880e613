"""Several real NCCL ranks, taking turns on one GPU if there are no more.

Each hop of a collective then waits for a time slice, so these servers have few and small steps.
"""

import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rorqual.config.layout import Layout
from rorqual.config.options import Config
from rorqual.ops.batch import Activation
from rorqual.ops.checks.trial import relative_error
from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.parcels.types import SpreadMoe, home_addresses
from rorqual.parallel.all_to_all import run_spread
from rorqual.parallel.distributed import connect
from tests.data import GOLDEN, SHAPES
from tests.golden import server_info, total
from tests.serving import HTTP, serve
from tests.supervisor.faults import faults

DEVICE = os.environ.get("RORQUAL_TEST_DEVICE", "cuda")  # "cpu" tries these tests without a GPU
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = [needs_a_gpu] if DEVICE == "cuda" else []

FLAGS = f"""
    --device {DEVICE} --share-gpus --max-total-tokens 4096 --context-length 512
    --chunked-prefill-size 64 --disable-adaptive-speculation --standby-workers off
"""
TREE = "--speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6"
ROWS = ["chat-0", "chat-3", "math-0", "code-0", "chat-7", "chat-4", "tool-call-0", "code-5"]
SAFE_MARGIN = 1  # between the two best logits; FP8 and the order of sums move them by less


@contextlib.contextmanager
def ranks(flags, *more, env=None):
    began = time.monotonic()
    with serve(*FLAGS.split(), *flags.split(), *more, env=env) as server:
        ready = time.monotonic()
        yield server
        print(
            f"\n{flags}: ready in {ready - began:.0f} s, used for {time.monotonic() - ready:.0f} s"
        )
        words = ("symmetric", "workspace", "WARNING", "ERROR")
        lines = [line for line in server.log().splitlines() if any(w in line for w in words)]
        print(*lines[:12], sep="\n")


def generate(server, prompts, tokens, **more):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, **more}
    response = HTTP.post(f"{server.url}/generate", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def check_tokens(server, names, tokens=28):
    """They must be one rank's, in float32, up to the first close call."""
    rows, compared = [GOLDEN[name] for name in names], 0
    for row, reply in zip(rows, generate(server, [r["prompt_token_ids"] for r in rows], tokens)):
        close = [at for at, margin in enumerate(row["margins"]) if margin < SAFE_MARGIN]
        sure = min([tokens, *close])
        assert reply["output_ids"][:sure] == row["output_token_ids"][:sure], row["id"]
        compared += sure
    assert compared > len(rows) * tokens / 2
    assert total(server, "verified_tokens_total") > 2 * total(server, "verify_steps_total")


@pytest.fixture(scope="class")
def pair(tmp_path_factory):
    """The server, a count of what its workers have done, and their own cache of kernels."""
    notes, cache = tmp_path_factory.mktemp("notes"), tmp_path_factory.mktemp("kernels")
    env = faults("gpu_diary" if DEVICE == "cuda" else "", notes) | {"TRITON_CACHE_DIR": str(cache)}
    with ranks(f"--tp 2 --max-running-requests 8 {TREE}", env=env) as server:
        yield server, lambda: Counter((notes / "diary").read_text().split()), cache


class TestTwoRanks:
    def test_the_tokens_are_one_ranks(self, pair):
        check_tokens(pair[0], ROWS)
        assert DEVICE == "cpu" or "inside their norms" in pair[0].log()

    @needs_a_gpu
    def test_collectives_are_inside_the_graphs_and_ready_means_warm(self, pair):
        server, diary, _ = pair
        before = diary()
        assert before["captured:all_reduce"] and before["captured:broadcast"]
        sampled = {"prompt": GOLDEN["tool-call-0"]["prompt_token_ids"], "max_tokens": 12, "n": 3}
        for more in (
            {"top_p": 0.9, "logprobs": 2},
            {"regex": "[a-z ]{9}"},
            {"presence_penalty": 1},
        ):
            assert HTTP.post(f"{server.url}/v1/completions", json=sampled | more).status_code == 200
        after = diary()
        assert after["replay"] > before["replay"] + 30
        assert after["compile"] == before["compile"] > 0
        assert after["captured:all_reduce"] == before["captured:all_reduce"]

    def test_a_stream_outlives_a_killed_rank(self, pair):
        server, _, cache = pair
        row, kernels = GOLDEN["chat-6"], set(cache.iterdir())
        victim, arrivals = server_info(server)["worker_pids"][1], []
        sampling = {"temperature": 0, "max_new_tokens": 200}
        body = {"input_ids": row["prompt_token_ids"], "sampling_params": sampling, "stream": True}
        with HTTP.stream("POST", f"{server.url}/generate", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    if not arrivals:
                        os.kill(victim, signal.SIGKILL)
                    arrivals.append(time.monotonic())
                    last = json.loads(line.removeprefix("data: "))
        print(f"longest pause {max(b - a for a, b in pairwise(arrivals)):.1f} s")
        assert last["output_ids"] == row["output_token_ids"][:200]
        assert server_info(server)["restarts"] == 1
        assert set(cache.iterdir()) == kernels


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("--tp 4 --dp 4 --ep 4 --max-running-requests 8", id="4 ranks"),
        pytest.param("--tp 8 --dp 2 --max-running-requests 4", id="8 ranks"),
        pytest.param(
            "--tp 2 --dp 2 --dist-backend gloo --max-running-requests 8",
            id="gloo",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_attention_groups_give_one_ranks_tokens(layout):
    with ranks(f"{layout} --enable-dp-attention") as server:
        check_tokens(server, ROWS[: int(layout.split()[-1])])
        info = server_info(server)
        assert (len(info["worker_pids"]), info["restarts"]) == (int(layout.split()[1]), 0)
        assert all(group["generated_tokens_total"] for group in info["internal_states"])


def test_balanced_all_to_all_gives_one_ranks_tokens_from_inside_graphs(tmp_path):
    flags = "--tp 2 --dp 2 --enable-dp-attention --max-running-requests 4"
    flags += " --enable-eplb --eplb-rebalance-num-iterations 4"
    env = faults("gpu_diary" if DEVICE == "cuda" else "", tmp_path)
    with ranks(f"{flags} --speculative-num-steps 2 --chunked-prefill-size 32", env=env) as server:
        if DEVICE == "cuda":
            before = Counter((tmp_path / "diary").read_text().split())
        check_tokens(server, ROWS[:4])
        assert server_info(server)["restarts"] == 0 < total(server, "expert_copies_total")
        if DEVICE == "cuda":
            after = Counter((tmp_path / "diary").read_text().split())
            assert before["captured:all_to_all_uneven"] and not after["captured:reduce_scatter"]
            assert after["replay"] > before["replay"] + 30
            assert after["compile"] == before["compile"]


@needs_a_gpu
@mock.patch.dict(os.environ)  # undoes what `connect` sets
def test_all_to_all_at_v3s_width_is_the_same_in_a_graph_and_with_exact_sizes():
    device, config = torch.device("cuda", 0), Config(model_path="", dist_backend="nccl")
    world = connect(config, Layout(), 0, device, dist.HashStore()).world
    weights, ops = RandomWeights(device, fp8=torch.float8_e4m3fn), KernelOps()
    local = weights.moe(weights.router(7168, 16, 8, groups=2), 2048, 1)
    addresses = torch.tensor(home_addresses(local, world.part), dtype=torch.int32, device=device)
    layer = SpreadMoe(local, world.part, addresses[:, None], by_pick=False)
    x, live = weights.normal(40, 7168), torch.arange(40, device=device) % 7 > 0
    run, graph = partial(run_spread, ops, world, layer, x, live, [40]), torch.cuda.CUDAGraph()
    try:
        run(padded=True)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            replayed = run(padded=True)
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, run(padded=False))
        assert relative_error(replayed, ops.moe(Activation(x), local, live)) < 0.01
    finally:
        graph.reset()
        dist.destroy_process_group()


@needs_a_gpu
def test_eight_ranks_at_v3s_full_width_decode_what_they_prefill(tmp_path):
    """The weights are random, so decodes in graphs are held against a prefill of their output."""
    config = json.loads((SHAPES / "deepseek-v3" / "config.json").read_text())
    fewer = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | fewer))
    flags = "--tp 8 --max-running-requests 2 --load-format dummy --skip-tokenizer-init"
    flags += " --disable-radix-cache --speculative-num-steps 1"
    prompts = [random.Random(n).choices(range(config["vocab_size"]), k=n) for n in (40, 9)]
    with ranks(flags, "--model-path", tmp_path) as server:
        decoded = generate(server, prompts, 6, return_logprob=True)
        whole = [prompt + reply["output_ids"] for prompt, reply in zip(prompts, decoded)]
        scored = generate(server, whole, 1, return_logprob=True, logprob_start_len=0)
        assert server_info(server)["restarts"] == 0
    for reply, again in zip(decoded, scored):
        first = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        second = [entry[0] for entry in again["meta_info"]["input_token_logprobs"]]
        print("decoded", first, "prefilled", second[-6:])
        assert second[-6:] == pytest.approx(first, abs=0.3)
        assert min(first) > sum(second[1:9]) / 8 + 1  # and are far likelier than random tokens


@needs_a_gpu
@mock.patch.dict(os.environ)  # undoes what `connect` sets
def test_each_nccl_collective_is_replayed():
    device, config = torch.device("cuda", 0), Config(model_path="", dist_backend="nccl")
    group = connect(config, Layout(), 0, device, dist.HashStore()).world
    x, graph = torch.zeros(4, 8, device=device), torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            gathered = group.all_gather(x)
            result = group.broadcast(group.all_reduce(group.reduce_scatter(gathered)))
        assert len({tensor.data_ptr() for tensor in (x, gathered, result)}) == 3
        for value in (1, 2):
            x.fill_(value)
            graph.replay()
            assert result.unique().tolist() == [value]
        assert group.least(7) == 7
    finally:
        graph.reset()  # NCCL waits for the graphs that hold its work before it shuts down
        dist.destroy_process_group()
