"""2,000 few-shot clients at once, under a draft tree and with no prefix cache.

    python -m benchmarks.many_clients [--clients N] [-- SERVE FLAGS]

Every request must finish, with the accuracy of plain decoding, and leave no row or page behind.
The engine audits its rows and pages whenever it idles, so a leak would show as a restart.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.data import rows
from tests.golden import server_info
from tests.serving import eventually, serve

SHOTS = 5
TREE = [
    *("--speculative-num-steps", 2, "--speculative-eagle-topk", 4),
    *("--speculative-num-draft-tokens", 4, "--disable-adaptive-speculation", "--disable-radix"),
]


def score(server, data, questions):
    command = [sys.executable, "-m", "rorqual", "bench", "gsm8k", "--json", "--data-path", data]
    command += ["--base-url", server.url, "--num-questions", questions, "--parallel", questions]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", type=int, default=2000)
    parser.add_argument("serve_flags", nargs="*")
    args = parser.parse_args()

    problems = rows("math")
    asked = itertools.islice(itertools.cycle(problems[SHOTS:]), args.clients)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "math.jsonl")
        data.write_text("\n".join(map(json.dumps, [*problems[:SHOTS], *asked])))
        with serve("--speculative-algorithm", "NONE", *args.serve_flags) as server:
            print("plain:", plain := score(server, data, args.clients), flush=True)
        with serve(*TREE, *args.serve_flags) as server:
            print("2/4/4:", drafted := score(server, data, args.clients), flush=True)
            eventually(
                lambda: not any(g["running"] for g in server_info(server)["internal_states"])
            )
            info = server_info(server)

    groups, kinds = info["internal_states"], ("running", "waiting", "used_tokens", "cached_tokens")
    left = {kind: sum(group[kind] for group in groups) for kind in kinds}
    left["restarts"] = info["restarts"]
    print("accept length:", groups[0]["avg_spec_accept_length"], "left:", left)
    return drafted["accuracy"] < plain["accuracy"] or any(left.values())


if __name__ == "__main__":
    sys.exit(main())
