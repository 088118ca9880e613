import asyncio
import shutil
import time

import openai
import pytest

from rorqual.batches import feeder, objects, slots
from rorqual.batches.objects import DAY
from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.server.batch_routes import BatchService
from tests.batches.client import (
    answers,
    connect,
    echoed,
    jsonl,
    lines_of,
    prompts,
    start,
    until,
    wait,
    wait_for_count,
)
from tests.batches.scripted import SLOTS, Model, in_thread
from tests.data import POCKET


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(feeder, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(feeder, "SWEEP_SECONDS", 0.05)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def other_model(tmp_path):
    return shutil.copytree(POCKET, tmp_path / "other")


def running(server, prefix):
    return sum(prompt.startswith(prefix) for prompt in list(server.model.running))


def test_a_new_batch_gets_an_even_share_of_the_lines_in_flight(store, gate):
    with in_thread(store) as server, connect(server) as client:
        quick_then_slow = prompts(SLOTS, "a", after=str(gate)) + prompts(99, "a+", seconds=999)
        start(client, jsonl(quick_then_slow))
        until(lambda: running(server, "a") == SLOTS)
        second = start(client, jsonl(prompts(99, "b", seconds=999)))
        wait(client, second, lambda batch: batch.status == "in_progress")
        time.sleep(0.5)
        assert len(server.model.started) == SLOTS

        gate.touch()
        until(lambda: (running(server, "a+"), running(server, "b")) == (SLOTS / 2, SLOTS / 2))
        client.batches.cancel(second.id)
        until(lambda: running(server, "a+") == SLOTS)


def test_more_batches_than_may_run_at_once_all_finish(store, monkeypatch):
    monkeypatch.setattr(feeder, "MAX_RUNNING", 2)
    with in_thread(store) as server, connect(server) as client:
        batches = {name: start(client, jsonl(prompts(30, name))) for name in "abcde"}
        for name, batch in batches.items():
            assert answers(client, wait(client, batch)) == echoed(30, name)


def test_a_busy_engine_is_asked_again_but_a_failed_request_is_final(store):
    bodies = [{"prompt": "busy", "statuses": [503, 429]}, {"prompt": "bad", "statuses": [500]}]
    with in_thread(store) as server, connect(server) as client:
        batch = wait(client, start(client, jsonl([*bodies, {"prompt": None}])))
        assert answers(client, batch) == [("r0", "BUSY")]
        failed, raised = lines_of(client, batch.error_file_id)
        assert (failed["response"]["status_code"], raised["error"]["code"]) == (500, "server_error")


def test_lines_outlive_an_engine_that_dies_for_good(store, gate):
    with in_thread(store) as server, connect(server) as client:
        batch = start(client, jsonl(prompts(3, after=str(gate))))
        until(lambda: len(server.model.running) == 3)
        server.model.state = "failed"
        gate.touch()
        until(lambda: len(server.model.started) > 9)
    with in_thread(store) as server, connect(server) as client:
        assert answers(client, wait(client, batch)) == echoed(3)


def test_a_batch_made_while_the_model_loads_waits_for_it(store):
    model = Model()
    model.state = "starting"
    with in_thread(store, model) as server, connect(server) as client:
        batch = start(client, jsonl(prompts(3)))
        time.sleep(0.3)
        assert not model.started
        model.state = "ready"
        assert answers(client, wait(client, batch)) == echoed(3)


def test_a_stop_just_as_the_feeders_poll_times_out_is_not_lost(store):
    deployment = Deployment.resolve(Config(model_path=str(POCKET), file_storage_path=str(store)))
    model = Model()

    async def stop_at_the_timeout():
        service = BatchService(deployment, "scripted", model.run_line, model.status)
        async with asyncio.timeout(60), service.running():
            while not service._task.cancelling():
                await asyncio.sleep(0)
        return service._task

    assert asyncio.run(stop_at_the_timeout()).cancelled()


def test_a_batch_cancelled_before_it_is_checked_still_accounts_for_every_line(store):
    model = Model()
    model.state = "starting"
    with in_thread(store, model) as server, connect(server) as client:
        valid, invalid = (start(client, jsonl(prompts(3)) * copies) for copies in (1, 2))
        for batch in (valid, invalid):
            assert client.batches.cancel(batch.id).in_progress_at is None
        model.state = "ready"
        valid, invalid = wait(client, valid), wait(client, invalid)
        assert (valid.status, valid.request_counts.failed) == ("cancelled", 3)
        errors = lines_of(client, valid.error_file_id)
        assert [line["custom_id"] for line in errors] == ["r0", "r1", "r2"]
        assert (invalid.status, invalid.errors.data[0].code) == ("cancelled", "duplicate_custom_id")
    assert not model.started


def test_the_lines_in_flight_are_bounded_in_bytes(store, gate, monkeypatch):
    monkeypatch.setattr(slots, "MAX_BYTES_IN_FLIGHT", 25_000)
    with in_thread(store) as server, connect(server) as client:
        batch = start(client, jsonl(prompts(9, after=str(gate), padding="x" * 10_000)))
        until(lambda: len(server.model.started) >= 3)
        time.sleep(0.3)
        assert len(server.model.started) == 3
        gate.touch()
        assert answers(client, wait(client, batch)) == echoed(9)


def test_servers_on_the_default_store_never_run_the_same_line(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with in_thread(None) as one, in_thread(None) as two:
        clients = [connect(one), connect(two)]
        batches = [
            start(clients[index % 2], jsonl(prompts(60, name, seconds=0.1)))
            for index, name in enumerate("abcd")
        ]
        for name, batch in zip("abcd", batches):
            assert answers(clients[0], wait(clients[1], batch)) == echoed(60, name)
    started = one.model.started + two.model.started
    assert len(started) == len(set(started)) == 240
    assert (tmp_path / "rorqual" / "store.sqlite3").exists()


def test_only_a_server_of_the_same_model_takes_a_batch_over(store, gate, other_model):
    content = jsonl(prompts(4) + prompts(4, "late", after=str(gate)))
    with in_thread(store, model_path=other_model) as stranger, connect(stranger) as client:
        with in_thread(store) as first:
            batch = start(connect(first), content)
            unwanted = start(connect(first), jsonl(prompts(2, "stuck", seconds=999)))
            wait_for_count(client, batch, 4)
        gate.touch()
        client.batches.cancel(unwanted.id)  # ending a batch takes no model
        assert wait(client, unwanted).status == "cancelled"
        assert client.batches.retrieve(batch.id).request_counts.completed == 4

        with in_thread(store) as second:
            assert wait(client, batch).request_counts.completed == 8
    assert stranger.model.started == []
    assert sorted(second.model.started) == ["late0", "late1", "late2", "late3"]


def test_other_weights_at_the_same_path_are_another_model(other_model):
    def key(**options):
        return feeder.model_key(Deployment.resolve(Config(**options)))

    before = key(model_path=str(other_model))
    assert key(model_path=f"{other_model}/../other/", served_model_name="x", port=1) == before
    assert key(model_path=str(other_model), load_format="dummy") != before
    shard = max(other_model.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    shard.chmod(0o600)
    content = shard.read_bytes()
    shard.write_bytes(content[: 1 << 16] + content[1 << 16 :][::-1])
    assert key(model_path=str(other_model)) != before


def test_batches_and_then_files_expire(store, monkeypatch):
    def skip_ahead(seconds):
        later = type("Clock", (), {"time": lambda: time.time() + seconds, "time_ns": time.time_ns})
        monkeypatch.setattr(objects, "time", later)

    with in_thread(store) as server, connect(server) as client:
        batch = start(client, jsonl(prompts(2) + prompts(1, "stuck", seconds=999)))
        wait_for_count(client, batch, 2)
        skip_ahead(DAY)
        batch = wait(client, batch)
        assert (batch.status, answers(client, batch)) == ("expired", echoed(2))
        assert batch.expired_at >= batch.expires_at
        [line] = lines_of(client, batch.error_file_id)
        assert (line["custom_id"], line["error"]["code"]) == ("r2", "batch_expired")

        (store / "files" / "notes.txt").write_text("not the store's")
        skip_ahead(32 * DAY)
        assert client.files.list().data == []
        with pytest.raises(openai.NotFoundError):
            client.files.content(batch.output_file_id)
        until(lambda: [path.name for path in (store / "files").iterdir()] == ["notes.txt"])
