"""The scheduler's durable jobs on a real broker, with the test in the place of the cluster."""

import asyncio
import contextlib
import json
import subprocess
import time
from pathlib import Path

import msgspec
import nats
import pytest
from processes import Services

from midspan import MidspanError
from midspan.services.scheduler.jobs.call import Call
from midspan.services.scheduler.jobs.durable import DurableJobs
from midspan.services.scheduler.jobs.objects import Objects
from midspan.shared.config.settings import Settings
from midspan.shared.protocol import jobs, stored


class ObjectsOf:
    """A transport from the gateway's `ObjectStore` straight to a desk's job store."""

    def __init__(self, desk):
        objects = Objects(desk.durable.store)
        self._handlers = {
            stored.PUT_OBJECT: (objects.put, stored.PutObject),
            stored.GET_OBJECT: (objects.get, stored.ObjectRequest),
            stored.LIST_OBJECTS: (objects.list, stored.ListObjects),
        }

    async def ask(self, subject, body):
        handle, kind = self._handlers[subject]
        return msgspec.json.encode(await handle(msgspec.convert(body, kind), Call(subject)))


class Broker(Services):
    """With `megabytes`, its store is a tmpfs of that size, in a mount namespace that lasts as long as this does."""

    def __init__(self, folder, megabytes=None):
        super().__init__()
        self.store = self.files = folder / "store"
        self.store.mkdir(exist_ok=True)
        self._config = folder / "nats.conf"
        self._config.write_text(f'jetstream {{store_dir: "{self.store}", max_file_store: 1TB}}')
        self._prefix = ()
        if megabytes:
            self._mount(megabytes)
        self.process = self.broker("-c", self._config, prefix=self._prefix)

    def _mount(self, megabytes):
        script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo && exec cat'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen(["unshare", "-m", "sh", "-c", script, self.store], **pipes))
        if not holder.stdout.readline():
            self.close()
            pytest.skip("needs the right to mount a tmpfs")
        self._prefix = ("nsenter", "-m", "-t", holder.pid)
        self.files = Path(f"/proc/{holder.pid}/root{self.store}")

    def restart(self):
        self.process.kill()
        self.process.wait()
        self.process = self.broker("-c", self._config, prefix=self._prefix)

    def holds(self, text):
        """Whether any file of the store has the text."""
        search = subprocess.run(["grep", "-rqsF", "--", text, self.files])
        return self.holds(text) if search.returncode == 2 else search.returncode == 0  # 2: a file went meanwhile.

    def fill(self):
        """As another program would. Gives the file."""
        filler = self.files / "filler"
        with filler.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space left"):
            while True:
                file.write(bytes(4096))
        return filler


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(MidspanError):
            value = condition()
            value = await value if asyncio.iscoroutine(value) else value
            if value:
                return value
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)


def answer(id, text, reason="stop"):
    return jobs.Reply(id=id, finished=True, choices=[jobs.Choice(0, text, [], reason)])


class Desk:
    def __init__(self, connection, **settings):
        self.connection = connection
        self.is_ready = True
        self.requests = []
        self.running = {}
        self.durable = DurableJobs(connection, Settings(**settings), self._start, self._stop, lambda owner: False)

    def _start(self, request, size, reader, owner):
        if not self.is_ready:
            raise MidspanError("try later", "overloaded")
        self.requests.append(request)
        self.running[request.id] = reader

    def _stop(self, id, owner):
        self.running.pop(id).send(answer(id, "so far", "cancelled"))

    async def submit(self, id, prompt="Hello", **options):
        request = msgspec.json.decode(json.dumps({"id": id, "prompt": prompt} | options), type=jobs.Request)
        return await self.durable.submit(request, lambda id: False)

    async def end(self, id, text):
        await until(lambda: id in self.running)
        self.running.pop(id).send(answer(id, text))

    async def complete(self, id, prompt, text):
        await self.submit(id, prompt)
        await self.end(id, text)
        await until(lambda: not self.durable.is_pending(id))

    async def result(self, id):
        """None while it has none."""
        reply = await self.durable.result(jobs.ResultRequest(id))
        return msgspec.json.decode(reply, type=jobs.Reply) if isinstance(reply, bytes) else None

    async def delete(self, id):
        return (await self.durable.delete(jobs.DeleteRequest(id))).deleted


@contextlib.asynccontextmanager
async def desk_at(broker, **settings):
    """Leaving it is as a kill of the scheduler: nothing is put in order."""

    async def ignore(error):
        pass

    options = {"reconnect_time_wait": 0.02, "max_reconnect_attempts": 1500, "error_cb": ignore}
    connection = await nats.connect(broker.url, **options)
    desk = Desk(connection, **settings)
    running = asyncio.create_task(desk.durable.run())
    try:
        yield desk
    finally:
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
        await connection.close()
