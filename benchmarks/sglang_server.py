"""SGLang 0.5.17's server on random weights, for `rorqual bench` to drive. It takes SGLang's flags.

python -m benchmarks.sglang_server --model-path tests/fixtures/shapes/v3-shard
"""

import os
import sys

from benchmarks.sglang_engine import scheduler_process

RANDOM_WEIGHTS = ["--load-format", "dummy", "--skip-tokenizer-init", "--grammar-backend", "none"]

if __name__ == "__main__":
    os.environ["SGLANG_HOST_IP"] = "127.0.0.1"  # or it probes a public address for its own
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    flags = [*RANDOM_WEIGHTS, "--host", "127.0.0.1", *sys.argv[1:]]
    launch_server(prepare_server_args(flags), run_scheduler_process_func=scheduler_process)
