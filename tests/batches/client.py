"""Driving batches through the official client."""

import json
import time

import openai

COMPLETIONS = "/v1/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def connect(server, api_key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0)


def jsonl(bodies, url=COMPLETIONS):
    requests = (
        {"custom_id": f"r{index}", "method": "POST", "url": url, "body": body}
        for index, body in enumerate(bodies)
    )
    return "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests).encode()


def prompts(count, prefix="p", **more):
    return [{"prompt": f"{prefix}{index}", **more} for index in range(count)]


def upload(client, content, name="in.jsonl", **options):
    return client.files.create(file=(name, content), purpose="batch", **options)


def start(client, content, url=COMPLETIONS, **options):
    file_id = content if isinstance(content, str) else upload(client, content).id
    return client.batches.create(
        input_file_id=file_id, endpoint=url, completion_window="24h", **options
    )


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.03)
    return value


def wait(client, batch, condition=lambda batch: batch.status in ENDED):
    return until(lambda: condition(found := client.batches.retrieve(batch.id)) and found)


def wait_for_count(client, batch, count):
    return wait(client, batch, lambda batch: batch.request_counts.completed >= count)


def lines_of(client, file_id):
    content = client.files.content(file_id).content if file_id else b""
    return [json.loads(line) for line in content.splitlines()]


def answers(client, batch):
    """Each line's label and text, in the order of the output file."""
    return [
        (line["custom_id"], line["response"]["body"]["choices"][0]["text"])
        for line in lines_of(client, batch.output_file_id)
    ]


def echoed(count, prefix="p", repeat=1):
    return [(f"r{index}", f"{prefix}{index}".upper() * repeat) for index in range(count)]
