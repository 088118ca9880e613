#!/usr/bin/env bash
# Long contexts and traffic on any server, as JSON lines. Arguments go to `rorqual bench serving`.
#
#   benchmarks/traffic.sh --base-url http://127.0.0.1:30000 > traffic.jsonl
set -euo pipefail
bench=(python3 -m rorqual bench serving --json --warm-ups 0 "$@")

"${bench[@]}" --concurrency 16 --conversations 32 --output-len 8 > /dev/null  # to warm up
"${bench[@]}" --workload chat --concurrency 1 4 16 64
"${bench[@]}" --workload agents

first_token() {
  "${bench[@]}" --system-len "$1" --input-len "$2" --output-len 1 --concurrency 1 --conversations 5
}
first_token 32768 64
first_token 32768 512
first_token 32768 2048
first_token 131072 1024

# Histories are cached before the clock starts, so all rows decode together.
decode_step() {
  "${bench[@]}" --concurrency "$1" --conversations "$1" --history-len "$2" --input-len 1 --output-len 160
}
decode_step 1 65536
decode_step 16 16384
