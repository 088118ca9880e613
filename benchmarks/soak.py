"""Mixed requests, batches, disconnects, bad and heavy input and worker kills, on its own server.

Run from the repository's root: python -m benchmarks.soak [--minutes 20] [SERVER FLAGS]
It exits with 1 if a reply is wrong, missing or repeated, if anything leaks, or if memory grows.
"""

import argparse
import asyncio
import collections
import itertools
import json
import math
import random
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import ClassVar

import httpx
import psutil

from benchmarks.heavy_inputs import INPUTS
from tests import cache_kinds
from tests.batches.client import ENDED, jsonl
from tests.data import GOLDEN
from tests.serving import serve
from tests.split.pair import serve_pair

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CHATS = [row for row in GOLDEN.values() if row["parsed"] and not row["id"].startswith("long")]
PLAIN_CHATS = [row for row in CHATS if row["id"].startswith("math")]
CODE = [row for row in GOLDEN.values() if row["id"].startswith("code")]
PATIENCE = 300  # seconds for any one reply
HEAVY_PATIENCE = 10  # after which a heavy input's client leaves, as some would take minutes
ALLOWED_GROWTH_MB = 20
# Left alone, glibc keeps much of what a heavy input freed, and a new peak would pass for a leak.
THRIFTY_MALLOC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": "131072",
    "MALLOC_TRIM_THRESHOLD_": "131072",
}
# Few rows and pages, so that requests are preempted and the prefix cache evicts.
FLAGS = (
    "--dtype", "float32", "--max-running-requests", 6, "--max-total-tokens", 1536,
    "--context-length", 1024, "--watchdog-timeout", 20,
)  # fmt: skip
BAD_INPUT = [
    (CHAT, b"{"),
    (CHAT, b"\xff\xfe\x00"),
    (CHAT, b'{"messages": []}'),
    (CHAT, b'{"messages": [{"role": "user", "content": "a"}], "regex": "("}'),
    (COMPLETIONS, b'{"prompt": [-5]}'),
    (COMPLETIONS, b'{"prompt": "a", "temperature": -1}'),
    (COMPLETIONS, b'{"prompt": "a", "max_tokens": 1000000}'),
    (COMPLETIONS, b'{"prompt": "a", "logprobs": 200000}'),
    (RESPONSES, b'{"input": 7}'),
    (MESSAGES, b'{"max_tokens": 5, "messages": [{"role": "user", "content": [{}]}]}'),
    ("/generate", b'{"input_ids": [999999]}'),
    ("/v1/batches", b'{"input_file_id": 7}'),
    ("/v1/files", b"not a form"),
]


def same(found, expected):
    assert found == expected, f"{found!r} is not {expected!r}"


def check_chat(message, row):
    same((message.get("content") or "").strip(), row["parsed"]["content"] or "")
    same((message.get("reasoning_content") or "").strip(), row["parsed"]["reasoning_content"] or "")
    names = [call["function"]["name"] for call in message.get("tool_calls") or []]
    same(names, [call["name"] for call in row["parsed"]["tool_calls"] or []])


class Traffic:
    """Each public method is one kind of request, and raises unless its reply is right."""

    VOCABULARY, LONGEST = range(100, 1600), 600  # of a random prompt
    ENDLESS = COMPLETIONS, {"prompt": "def", "max_tokens": 1000, "ignore_eos": True}

    def __init__(self, http, seed, direct_url):
        """Heavy inputs go past any relay, which would lose a refusal that comes mid-body."""
        self._http, self._direct_url = http, direct_url
        self._random = random.Random(seed)
        self._sampled = {}
        self._heavy = itertools.cycle(INPUTS.items())
        self.heavy_endings = collections.Counter()

    async def _json(self, method, path, **options):
        reply = await self._http.request(method, path, **options)
        assert reply.status_code == 200, f"{reply.status_code} {reply.text}"
        return reply.json()

    async def _stream(self, path, body):
        """Each choice's events, once each is known to have ended exactly once."""
        async with self._http.stream("POST", path, json=body | {"stream": True}) as reply:
            same(reply.status_code, 200)
            data = [line[6:] async for line in reply.aiter_lines() if line.startswith("data: ")]
        same(data.index("[DONE]"), len(data) - 1)
        choices = [[] for _ in range(body.get("n", 1))]
        for event in map(json.loads, data[:-1]):
            assert "error" not in event, event
            for choice in event["choices"]:
                choices[choice["index"]].append(choice)
        for events in choices:
            same([i for i, event in enumerate(events) if event["finish_reason"]], [len(events) - 1])
        return choices

    async def chat(self):
        row = self._random.choice(CHATS)
        check_chat(
            (await self._json("POST", CHAT, json=row["request"]))["choices"][0]["message"], row
        )

    async def streamed_chat(self):
        row = self._random.choice(CHATS)
        [events] = await self._stream(CHAT, row["request"])
        deltas = [event["delta"] for event in events]
        message = {
            part: "".join(delta.get(part) or "" for delta in deltas)
            for part in ("content", "reasoning_content")
        }
        calls = [call for delta in deltas for call in delta.get("tool_calls") or []]
        check_chat(message | {"tool_calls": [call for call in calls if call.get("id")]}, row)

    async def response(self):
        """It is stored, read back and deleted."""
        row = self._random.choice(PLAIN_CHATS)
        body = {"input": row["request"]["messages"], "temperature": 0, "max_output_tokens": 400}
        reply = await self._json("POST", RESPONSES, json=body)
        [message] = (item for item in reply["output"] if item["type"] == "message")
        same(message["content"][0]["text"].strip(), row["parsed"]["content"])
        same((await self._json("GET", f"{RESPONSES}/{reply['id']}"))["output"], reply["output"])
        await self._json("DELETE", f"{RESPONSES}/{reply['id']}")

    async def streamed_message(self):
        row = self._random.choice(PLAIN_CHATS)
        body = {"messages": row["request"]["messages"], "temperature": 0, "max_tokens": 400}
        async with self._http.stream("POST", MESSAGES, json=body | {"stream": True}) as reply:
            same(reply.status_code, 200)
            data = [line[6:] async for line in reply.aiter_lines() if line.startswith("data: ")]
        events = [json.loads(each) for each in data]
        same([event["type"] for event in events].index("message_stop"), len(events) - 1)
        text = "".join(event.get("delta", {}).get("text", "") for event in events)
        same(text.strip(), row["parsed"]["content"])

    async def seeded_sampling(self):
        """The same seed must give the same text, whatever happens meanwhile."""
        seed = self._random.randrange(len(CODE))
        options = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3, "seed": seed}
        body = CODE[seed]["request"] | options | {"n": 2, "max_tokens": 32, "logprobs": 2}
        texts = [
            "".join(e["text"] for e in events) for events in await self._stream(COMPLETIONS, body)
        ]
        same(texts, self._sampled.setdefault(seed, texts))

    async def structured_output(self):
        words = [f"w{self._random.randrange(10**6)}" for _ in range(2)]
        form = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": words}}}
        body = GOLDEN["math-0"]["request"] | {"response_format": form}
        reply = await self._json("POST", CHAT, json=body)
        assert json.loads(reply["choices"][0]["message"]["content"]) in words

    async def fresh_prompt(self):
        ids = self._random.choices(self.VOCABULARY, k=self._random.randint(1, self.LONGEST))
        sampling = {"max_new_tokens": self._random.randint(0, 20), "ignore_eos": True}
        reply = await self._json(
            "POST", "/generate", json={"input_ids": ids, "sampling_params": sampling}
        )
        same(reply["meta_info"]["completion_tokens"], sampling["max_new_tokens"])

    async def disconnect(self):
        (path, body), stream = self.ENDLESS, self._random.random() < 0.7
        request = asyncio.create_task(self._http.post(path, json=body | {"stream": stream}))
        await asyncio.wait([request], timeout=self._random.uniform(0, 0.5))
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)

    async def bad_input(self):
        path, body = self._random.choice(BAD_INPUT)
        reply = await self._http.post(path, content=body)
        same(reply.status_code, 400)
        assert reply.json()["error"]["message"]

    async def heavy_input(self):
        """Each in its turn."""
        name, heavy = next(self._heavy)
        body = await asyncio.to_thread(heavy.body)
        try:
            async with (
                asyncio.timeout(HEAVY_PATIENCE),
                self._http.stream("POST", self._direct_url + heavy.path, content=body) as reply,
            ):
                assert reply.status_code in heavy.statuses, (name, (await reply.aread())[:200])
                async for _ in reply.aiter_raw():
                    pass
        except TimeoutError:
            self.heavy_endings["left"] += 1
        else:
            self.heavy_endings[reply.status_code] += 1

    async def batch(self):
        rows, cancel = self._random.sample(CHATS, 6), self._random.random() < 0.3
        content = jsonl([*(row["request"] for row in rows), {"top_p": math.nan}], CHAT)
        file = await self._json(
            "POST", "/v1/files", files={"file": content}, data={"purpose": "batch"}
        )
        batch = await self._json(
            "POST", "/v1/batches", json={"input_file_id": file["id"], "endpoint": CHAT}
        )
        while batch["status"] not in ENDED:
            await asyncio.sleep(0.3)
            if cancel and batch["status"] == "in_progress":
                await self._http.post(f"/v1/batches/{batch['id']}/cancel")
            batch = await self._json("GET", f"/v1/batches/{batch['id']}")

        labels = []
        for file_id in filter(None, [batch["output_file_id"], batch["error_file_id"]]):
            content = (await self._http.get(f"/v1/files/{file_id}/content")).content
            await self._json("DELETE", f"/v1/files/{file_id}")
            for line in map(json.loads, content.splitlines()):
                labels.append(index := int(line["custom_id"][1:]))
                if file_id == batch["output_file_id"]:
                    check_chat(line["response"]["body"]["choices"][0]["message"], rows[index])
        same(sorted(labels), list(range(7)))
        if not cancel:
            same(batch["request_counts"], {"total": 7, "completed": 6, "failed": 1})

    WEIGHTS: ClassVar = {
        chat: 4,
        streamed_chat: 6,
        response: 2,
        streamed_message: 2,
        seeded_sampling: 3,
        structured_output: 2,
        fresh_prompt: 2,
        disconnect: 4,
        bad_input: 4,
        batch: 1,
        heavy_input: 6,
    }


class TokenTraffic(Traffic):
    """For a model with another kind of cache, which has no text and no recorded answers."""

    VOCABULARY, LONGEST = range(cache_kinds.VOCABULARY), 300
    ENDLESS = (
        "/generate",
        {"input_ids": [5], "sampling_params": {"max_new_tokens": 300, "ignore_eos": True}},
    )

    def __init__(self, kind, plain_answers, *others):
        super().__init__(*others)
        self._kind, self._plain_answers = kind, plain_answers

    async def known_prompt(self):
        """With several salts, they are more than the pool holds."""
        prompt, expected = self._random.choice(self._plain_answers)
        body = cache_kinds.body_of(prompt) | {"cache_salt": self._random.choice("abc")}
        reply = await self._json("POST", "/generate", json=body)
        cache_kinds.Answer.of(reply).check(expected, self._kind)

    WEIGHTS: ClassVar = {known_prompt: 6, Traffic.fresh_prompt: 1, Traffic.disconnect: 2}


class Soak:
    def __init__(self, server, http, args, new_traffic):
        self._http, self._args = http, args
        self._servers = [server.decode, server.prefill] if args.split else [server]
        self._apis = [psutil.Process(each.process.pid) for each in self._servers]
        self.traffic = new_traffic(http, args.seed, self._servers[0].url)
        self._random = random.Random(args.seed)
        self._in_flight = 0
        self.sent, self.kills = collections.Counter(), collections.Counter()
        self.interrupted = 0
        self.faults, self.readings = [], []

    async def run(self):
        """Workers are killed in the first half only, since a restart would hide their leaks."""
        rounds = self._args.rounds
        seconds = 60 * self._args.minutes / rounds
        for index in range(rounds):
            end = time.monotonic() + seconds
            work = [self._client(end) for _ in range(self._args.clients)]
            if index < rounds // 2:
                work.append(
                    self._kill(signal.SIGSTOP if index % 3 == 2 else signal.SIGKILL, seconds)
                )
            await asyncio.gather(*work)
            await self._guarded("idle check", self._check_idle())
        self._check_memory(self.readings[rounds // 2 :])
        return await self._info()

    async def _guarded(self, name, work):
        try:
            await asyncio.wait_for(work, PATIENCE)
        except Exception as error:
            self.faults.append(f"{name}: {error!r}"[:400])
            print("FAULT", self.faults[-1], flush=True)

    async def _client(self, end):
        weights = self.traffic.WEIGHTS
        while time.monotonic() < end:
            [kind] = self._random.choices(list(weights), weights.values())
            self.sent[kind.__name__] += 1
            self._in_flight += 1
            await self._guarded(kind.__name__, kind(self.traffic))
            self._in_flight -= 1
            await asyncio.sleep(self._random.expovariate(1 / self._args.pause))

    async def _kill(self, how, seconds):
        await asyncio.sleep(self._random.uniform(0.1, 0.4) * seconds)
        for _ in range(100):
            info = await self._info()
            if any(group["running"] for group in info["internal_states"]):
                break
            await asyncio.sleep(0.05)
        self._random.choice(self._workers(info)).send_signal(how)
        self.kills[how.name] += 1
        self.interrupted += self._in_flight

    def _workers(self, info):
        """Only ever our own servers' children."""
        children = [child for api in self._apis for child in api.children(recursive=True)]
        return [child for child in children if child.pid in info["worker_pids"]]

    async def _info(self):
        """Of a prefill and a decode server, as if they were one."""
        urls = [f"{server.url}/server_info" for server in self._servers]
        info, *others = [(await self._http.get(url)).json() for url in urls]
        for other in others:
            for name in ("restarts", "worker_pids", "internal_states"):
                info[name] += other[name]
            info["state"] = other["state"] if info["state"] == "ready" else info["state"]
        return info

    async def _check_idle(self):
        """An idle scheduler also counts its pages and rows, and would restart over a leak."""
        held = ("running", "waiting", "used_tokens")
        while True:
            info = await self._info()
            settled = info["state"] == "ready" and info["restarts"] >= self.kills.total()
            if settled and not any(group[n] for group in info["internal_states"] for n in held):
                break
            await asyncio.sleep(0.2)
        reading = {
            "api MB": sum(api.memory_info().rss for api in self._apis) / 1e6,
            "worker MB": sum(worker.memory_info().rss for worker in self._workers(info)) / 1e6,
            "api files": sum(api.num_fds() for api in self._apis),
        }
        self.readings.append(reading)
        figures = ", ".join(f"{name} {value:.0f}" for name, value in reading.items())
        print(f"round {len(self.readings)}: {self.sent.total()} sent, {figures}", flush=True)
        same(info["restarts"], self.kills.total())

    def _check_memory(self, readings):
        half = len(readings) // 2
        for name in ("api MB", "worker MB") if half else ():
            early, late = (
                statistics.median(reading[name] for reading in part)
                for part in (readings[:half], readings[half:])
            )
            print(f"{name}: {early:.1f} in the third quarter, {late:.1f} in the last")
            if late - early > ALLOWED_GROWTH_MB:
                self.faults.append(f"{name} grew by {late - early:.0f}")


async def soak(server, args, new_traffic):
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=server.url, timeout=PATIENCE, limits=limits) as http:
        run = Soak(server, http, args, new_traffic)
        groups = (await run.run())["internal_states"]
    print("sent:", dict(run.sent.most_common()))
    print("heavy inputs:", dict(run.traffic.heavy_endings))
    print(f"kills: {dict(run.kills)}, with {run.interrupted} requests in flight")
    for total in ("generated_tokens_total", "preemptions_total", "expert_copies_total"):
        print(f"{total}: {sum(group[total] for group in groups)}")
    moved = ("host_hit_tokens_total", "storage_hit_tokens_total", "received_tokens_total")
    print("tokens moved:", {name: sum(group[name] for group in groups) for name in moved})
    print(f"faults: {len(run.faults)}", *run.faults, sep="\n")
    if run.faults:
        print(server.log(), file=sys.stderr)
    return bool(run.faults)


def model_and_traffic(cache, folder):
    """The flags that choose the model, and what to send it."""
    if not cache:
        return [], Traffic
    kind = cache_kinds.KINDS[cache]
    flags = [*kind.flags(folder), "--max-total-tokens", 2 * cache_kinds.CONTEXT]
    return flags, partial(TokenTraffic, kind, cache_kinds.plain_answers(*flags))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=20, help="each ends in a check for leaks")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--pause", type=float, default=4, help="a client's mean wait, in seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", action="store_true", help="a prefill and a decode server")
    parser.add_argument("--cache", choices=cache_kinds.KINDS, help="a small model that has this")
    args, flags = parser.parse_known_args()
    start = serve_pair if args.split else serve
    with tempfile.TemporaryDirectory() as folder:
        model, new_traffic = model_and_traffic(args.cache, Path(folder, "model"))
        with start(*FLAGS, *model, *flags, "--host", "127.0.0.1", env=THRIFTY_MALLOC) as server:
            faulty = asyncio.run(soak(server, args, new_traffic))
    sys.exit(faulty)
