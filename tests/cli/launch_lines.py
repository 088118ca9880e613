"""Lines that DeepSeek operators ran against SGLang, each with the GPU that it ran on."""

import pytest

from tests.data import SHAPES

_TREE = "--speculative-num-steps 2 --speculative-eagle-topk 4 --speculative-num-draft-tokens 4"
_LINES = {
    "tree-sampled": (
        "mi300x",
        "--model MODEL --host 0.0.0.0 --port 30000 --mem-fraction-static 0.7 "
        "--tensor-parallel-size 8 --log-level debug --speculative-algorithm EAGLE "
        f"--speculative-draft DRAFT {_TREE} --chunked-prefill-size 131072 --context-length 131072 "
        "--trust-remote --reasoning-parser deepseek-r1 --tool-call-parser deepseekv3 "
        "--watchdog-timeout 119",
    ),
    "tree-half-memory": (
        "mi308x",
        "--host 0.0.0.0 --trust-remote-code --tp 8 --model-path MODEL --speculative-algo NEXTN "
        f"--speculative-draft DRAFT {_TREE} --mem-fraction-static 0.5",
    ),
    "chain-metrics": (
        "mi300x",
        "--model-path MODEL --port 5000 --host 0.0.0.0 --served-model-name deepseek-r1 "
        "--trust-remote-code --tp-size 8 --enable-metrics --mem-fraction-static 0.7 "
        "--speculative-algo NEXTN --speculative-draft DRAFT --speculative-num-steps 2 "
        "--speculative-eagle-topk 1 --speculative-num-draft-tokens 2",
    ),
    "tree-no-cache": (
        "mi300x",
        "--host 0.0.0.0 --trust-remote-code --tp 8 --model-path MODEL --speculative-algo NEXTN "
        f"--speculative-draft DRAFT {_TREE} --mem-fraction-static 0.7 --disable-radix",
    ),
    "dp-attention": (
        "h200",
        "--model-path MODEL --speculative-algorithm EAGLE --speculative-draft-model-path DRAFT "
        "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 2 "
        "--trust-remote-code --tp 8 --enable-dp-attention --dp 8",
    ),
    "two-nodes": (
        "h800",
        "--model-path MODEL --tp 16 --nccl-init-addr NODE0:5000 --nnodes 2 --node-rank 0 "
        "--trust-remote-code --host 0.0.0.0",
    ),
    "torch-compile": (
        "mi300x",
        "--model MODEL --tp 8 --trust-remote-code --chunked-prefill-size 131072 "
        "--enable-torch-compile --torch-compile-max-bs 256",
    ),
}


def flags_of(name, model=SHAPES / "deepseek-v3", draft=SHAPES / "deepseek-v3-nextn"):
    paths = {"MODEL": str(model), "DRAFT": str(draft)}
    return [paths.get(word, word) for word in _LINES[name][1].split()]


every_line = pytest.mark.parametrize(("line", "gpu"), [(k, v[0]) for k, v in _LINES.items()])
