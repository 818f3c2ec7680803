"""The loopback provider with the batch APIs of Anthropic and OpenAI, which bill half."""

import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email import message_from_bytes

from tests.support import wire
from tests.support.provider import Provider, _Handler
from tests.support.responses import Responses


@dataclass
class Job:
    id: str
    protocol: type
    requests: dict
    created_at: float = field(default_factory=time.time)
    results: list | None = None
    is_cancelled: bool = False
    polls: int = 0


class BatchProvider(Provider):
    """A job is billed when it is created, and shows its results after `polls_needed` polls."""

    def __init__(self, script=(), **options):
        super().__init__(script, **options)
        self._server.RequestHandlerClass = _BatchHandler
        self.jobs, self.files = {}, {}
        self.polls_needed = 0
        self.poll_faults, self.create_faults, self.list_faults = [], [], []
        self.on_create = lambda job: None

    @property
    def batch_bill(self):
        return self.bill / 2

    @property
    def submitted(self):
        return [body for job in self.jobs.values() for body in job.requests.values()]

    def create(self, protocol, requests):
        job = Job(f"job_{time.time_ns()}", protocol, requests)
        job.results = [(id_, *self._result(protocol, body)) for id_, body in requests.items()]
        self.jobs[job.id] = job
        self.on_create(job)
        return job

    def _result(self, protocol, body):
        reply, fault = self.answer(protocol, body)
        if fault and isinstance(fault.kind, int):
            return fault.kind, fault.body or protocol.error(fault.kind, "refused")
        return 200, protocol.whole(reply, body["model"])

    def describe(self, job):
        has_ended, size = job.polls > self.polls_needed, len(job.requests)
        if job.protocol is wire.Anthropic:
            at = datetime.fromtimestamp(job.created_at, UTC).isoformat()
            counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
            return {
                "id": job.id,
                "type": "message_batch",
                "processing_status": "ended" if has_ended else "in_progress",
                "request_counts": counts | {"succeeded" if has_ended else "processing": size},
                "created_at": at,
                "expires_at": at,
                "results_url": f"{self.url}/v1/messages/batches/{job.id}/results",
            }
        return {
            "id": job.id,
            "object": "batch",
            "endpoint": "/v1/responses",
            "completion_window": "24h",
            "status": "completed" if has_ended else "in_progress",
            "created_at": int(job.created_at),
            "input_file_id": "file_in",
            "output_file_id": job.id if has_ended else None,
            "request_counts": {"total": size, "completed": size * has_ended, "failed": 0},
        }

    def lines(self, job):
        for id_, status, body in reversed(job.results):  # in no promised order
            if job.protocol is Responses:
                yield {"custom_id": id_, "response": {"status_code": status, "body": body}}
            elif status == 200:
                yield {"custom_id": id_, "result": {"type": "succeeded", "message": body}}
            else:
                yield {"custom_id": id_, "result": {"type": "errored", "error": body}}


class _BatchHandler(_Handler):
    def do_POST(self):
        provider, path = self.server.provider, self.path.partition("?")[0]
        if not re.search("/(batches|files)", path):
            return super().do_POST()
        data = self.rfile.read(size := int(self.headers["content-length"] or 0))
        if len(data) < size:
            raise ConnectionError
        if path.endswith("/cancel"):
            (job := provider.jobs[path.split("/")[-2]]).is_cancelled = True
            return self._send(200, provider.describe(job))
        if path.endswith("/files"):
            head = f"content-type: {self.headers['content-type']}\r\n\r\n".encode()
            [part] = (it for it in message_from_bytes(head + data).walk() if it.get_filename())
            provider.files[name := f"file_{time.time_ns()}"] = part.get_payload(decode=True)
            return self._send(200, {"id": name, "object": "file"})
        body, fault = json.loads(data), provider.create_faults and provider.create_faults.pop(0)
        if isinstance(fault, int):
            return self._send(fault, wire.Anthropic.error(fault, "try later"))
        if "requests" in body:
            given = {it["custom_id"]: it["params"] for it in body["requests"]}
            job = provider.create(wire.Anthropic, given)
        else:
            lines = map(json.loads, provider.files[body["input_file_id"]].splitlines())
            job = provider.create(Responses, {it["custom_id"]: it["body"] for it in lines})
        if fault == "drop":
            self.close_connection = True
            return None
        return self._send(200, provider.describe(job))

    def do_GET(self):
        provider, parts = self.server.provider, self.path.partition("?")[0].split("/")
        if parts[-1] == "batches":
            return self._list(provider)
        if parts[-1] in ("results", "content"):
            lines = provider.lines(provider.jobs[parts[-2]])
            return self._send(200, "".join(f"{json.dumps(line)}\n" for line in lines))
        if provider.poll_faults:
            return self._refuse(provider.poll_faults.pop(0))
        (job := provider.jobs[parts[-1]]).polls += 1
        return self._send(200, provider.describe(job))

    def _list(self, provider):
        """Newest first, and one job to a page."""
        if provider.list_faults:
            return self._refuse(provider.list_faults.pop(0))
        ids = list(provider.jobs)
        if after := re.search(r"after(?:_id)?=(\w+)", self.path):
            del ids[ids.index(after[1]) :]
        page = [provider.describe(provider.jobs[id_]) for id_ in ids[-1:]]
        return self._send(200, {"data": page, "has_more": len(ids) > 1, "last_id": ids and ids[-1]})

    def _refuse(self, status):
        error = wire.Anthropic.error(status, "not now")
        return self._send(status, error, {"x-should-retry": "false"})

    def do_DELETE(self):
        self._send(200, {"id": self.path.split("/")[-1], "deleted": True})
