"""OpenAI's Files and Batches routes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
import platformdirs
from fastapi import APIRouter, Request, Response
from msgspec import Meta
from starlette.responses import FileResponse

from rorqual.batches.database import StoreError, off_loop
from rorqual.batches.feeder import RETRY_SECONDS, Feeder, model_key
from rorqual.batches.objects import DAY, FILE_LIFETIME, Batch, File, Problem, Problems
from rorqual.batches.run import RunLine
from rorqual.batches.store import NotFoundError, Store
from rorqual.config.deployment import Deployment
from rorqual.errors import RequestError
from rorqual.server import uploads
from rorqual.server.dialects.table import BATCH_ENDPOINTS
from rorqual.server.errors import HttpError
from rorqual.server.receiving import chunks, small_body
from rorqual.server.transport import json_response
from rorqual.supervisor.backend import Status

log = logging.getLogger(__name__)

T = TypeVar("T")
Lifetime = Annotated[int, Meta(ge=3600, le=FILE_LIFETIME)]
Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class _FileForm(msgspec.Struct):
    purpose: str
    anchor: Literal["created_at"] = msgspec.field(
        name="expires_after[anchor]", default="created_at"
    )
    lifetime: Lifetime = msgspec.field(name="expires_after[seconds]", default=FILE_LIFETIME)


class _FileQuery(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class _BatchQuery(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    unfinished: bool = False


class _Expiry(msgspec.Struct):
    seconds: Lifetime
    anchor: Literal["created_at"] = "created_at"


class _NewBatch(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Annotated[Metadata, Meta(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None


class BatchService:
    """The routes, and the feeder behind them. Online serving depends on neither."""

    def __init__(
        self,
        deployment: Deployment,
        served_name: str,
        run_line: RunLine,
        status: Callable[[], Status],
    ) -> None:
        self._deployment = deployment
        self._served_name = served_name
        self._run_line = run_line
        self._status = status
        self._feeder: Feeder | None = None
        self._unavailable = ""
        self._tried_opening = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._stopped = False

        self.router = router = APIRouter(prefix="/v1")
        router.post("/files")(self.upload_file)
        router.get("/files")(self.list_files)
        router.get("/files/{file_id}")(self.get_file)
        router.get("/files/{file_id}/content")(self.download_file)
        router.delete("/files/{file_id}")(self.delete_file)
        router.post("/batches")(self.create_batch)
        router.get("/batches")(self.list_batches)
        router.get("/batches/{batch_id}")(self.get_batch)
        router.post("/batches/{batch_id}/cancel")(self.cancel_batch)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = self._task = asyncio.create_task(self._feed())
        try:
            yield
        finally:
            self.stop()
            await asyncio.wait([task])
            if self._feeder:
                await off_loop(None, self._feeder.store.close)

    def stop(self) -> None:
        """Drops the lines in flight, for the next server to run. The routes go on working."""
        # Only once, or its last save is cut short. `cancelling()` would count its own timeouts.
        if self._task and not self._stopped:
            self._stopped = True
            self._task.cancel()
        self._tried_opening.set()

    async def _feed(self) -> None:
        while True:
            try:
                feeder = self._feeder = await self._open()
            except Exception as error:  # whatever it is, online requests must still be served
                if not self._unavailable:
                    log.error("files and batches are off for now. %s", error)
                self._unavailable = str(error)
                self._tried_opening.set()
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._unavailable = ""
            self._tried_opening.set()
            await feeder.run()
            log.error("the batch store was removed, with all that it held; opening it again")
            self._tried_opening.clear()
            self._feeder = None
            await off_loop(None, feeder.store.close)

    async def _open(self) -> Feeder:
        chosen = self._deployment.config.file_storage_path
        folder = Path(chosen).expanduser() if chosen else platformdirs.user_data_path("rorqual")
        key = await off_loop(None, lambda: model_key(self._deployment))
        feeder = Feeder(await Store.open(folder), key, self._run_line, self._status)
        log.info("files and batches are kept in %s", folder)
        return feeder

    @contextlib.asynccontextmanager
    async def _opened(self) -> AsyncIterator[tuple[Store, Feeder]]:
        await self._tried_opening.wait()
        if not self._feeder:
            raise HttpError(503, f"Files and batches are unavailable. {self._unavailable}")
        try:
            yield self._feeder.store, self._feeder
        except NotFoundError as error:
            raise HttpError(404, str(error)) from None
        except StoreError as error:
            raise HttpError(507, str(error)) from None

    async def upload_file(self, request: Request) -> Response:
        declared = int(request.headers.get("content-length", 0))
        uploads.check_size(declared - uploads.MAX_FORM_BYTES)
        async with self._opened() as (store, _):
            draft = await store.call(store.draft, declared)
            try:
                upload = uploads.Upload(request.headers.get("content-type", ""), draft)
                async for chunk in chunks(request):
                    await store.call(upload.write, chunk)
                await store.scan(upload.finish)
                fields = {name: raw.decode(errors="replace") for name, raw in upload.fields.items()}
                form = _convert(fields, _FileForm)
                _require("purpose", form.purpose, ["batch"])
                file = await store.call(store.add_file, draft, upload.filename, form.lifetime)
            finally:
                await store.call(draft.close)
        return json_response(file)

    async def list_files(self, request: Request) -> Response:
        query = _convert(request.query_params, _FileQuery)
        async with self._opened() as (store, _):
            files = await store.call(
                store.files, query.after, query.limit + 1, query.purpose, query.order == "asc"
            )
        return _page(files, query.limit)

    async def get_file(self, file_id: str) -> Response:
        async with self._opened() as (store, _):
            return json_response(await store.call(store.file, file_id))

    async def download_file(self, file_id: str) -> Response:
        async with self._opened() as (store, _):
            await store.call(store.file, file_id)
            path = store.content(file_id)
            if not await store.call(path.exists):
                raise NotFoundError("file", file_id)
        kind = "application/octet-stream"
        return FileResponse(path, media_type=kind, filename=f"{file_id}.jsonl")

    async def delete_file(self, file_id: str) -> Response:
        async with self._opened() as (store, _):
            await store.call(store.delete_file, file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True})

    async def create_batch(self, request: Request) -> Response:
        async with self._opened() as (store, feeder):
            asked = await small_body(request, _NewBatch)
            _require("endpoint", asked.endpoint, BATCH_ENDPOINTS)
            _require("completion_window", asked.completion_window, ["24h"])
            batch = Batch(
                endpoint=asked.endpoint,
                model=self._served_name,
                input_file_id=asked.input_file_id,
                metadata=asked.metadata,
            )
            batch.expires_at = batch.created_at + DAY
            expiry = asked.output_expires_after or _Expiry(FILE_LIFETIME)
            await store.call(store.add_batch, batch, feeder.model_key, expiry.seconds)
            feeder.wake()
        return json_response(batch)

    async def list_batches(self, request: Request) -> Response:
        query = _convert(request.query_params, _BatchQuery)
        async with self._opened() as (store, feeder):
            batches = await store.call(
                store.batches, query.after, query.limit + 1, query.unfinished
            )
        return _page([_explained(batch, feeder) for batch in batches], query.limit)

    async def get_batch(self, batch_id: str) -> Response:
        async with self._opened() as (store, feeder):
            return json_response(_explained(await store.call(store.batch, batch_id), feeder))

    async def cancel_batch(self, batch_id: str) -> Response:
        async with self._opened() as (store, feeder):
            batch = await store.call(store.cancel, batch_id)
            feeder.wake()
        return json_response(batch)


def _explained(batch: Batch, feeder: Feeder) -> Batch:
    if trouble := feeder.trouble(batch.id):
        batch.errors = Problems([Problem("batch_paused", f"{trouble}. The batch will carry on")])
    return batch


def _convert(values: Mapping[str, str], kind: type[T]) -> T:
    try:
        return msgspec.convert({k: v for k, v in values.items() if v}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None


def _require(param: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise RequestError(f"{param} must be {' or '.join(allowed)}, not {value!r}", param)


def _page(found: Sequence[File | Batch], limit: int) -> Response:
    data = found[:limit]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    more = len(found) > limit
    return json_response(
        {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}
    )
