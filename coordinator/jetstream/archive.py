"""Ended jobs in JetStream: writing them, and finding them again."""

import asyncio
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from nats.js import JetStreamContext
from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError

from gpufleet.bus import subjects
from gpufleet.bus.streams import ARCHIVE_STREAM
from gpufleet.coordinator.core.model.lookup import job_id_in
from gpufleet.schemas.formats import too_new
from gpufleet.schemas.records import FORMAT, ArchivedJob, Identity, Instance, Template

INSTANCES_PER_MESSAGE = 250


class ArchiveCopy(NamedTuple):
    """Where a job's main message is in the archive stream."""

    subject: str
    sequence: int


class _JobFormat(msgspec.Struct):
    """The part of an archived job that every version of gpufleet can read."""

    format: int = FORMAT


class Archive:
    def __init__(self, jetstream: JetStreamContext, identity: Identity) -> None:
        self._jetstream = jetstream
        self._root = f"{subjects.ARCHIVE}.{identity.archive_key}"

    async def file(self, *jobs: ArchivedJob) -> list[ArchiveCopy]:
        """A job's main message is written last, so a reader who finds it finds its further pages too.

        The main messages are sent together but in order, because a lookup by name takes the latest.
        """
        heads = [await self._file_further_pages(archived) for archived in jobs]
        return await asyncio.gather(*map(self._file_head, heads))

    async def _file_further_pages(self, archived: ArchivedJob) -> ArchivedJob:
        job, instances, step = archived.job, archived.instances, INSTANCES_PER_MESSAGE
        further = [instances[start : start + step] for start in range(step, len(instances), step)]
        for number, page in enumerate(further):
            await self._jetstream.publish(self._page_subject(job.id, number), msgspec.json.encode(page))
        for template in archived.other_templates:
            subject = self._template_subject(job.id, template.version)
            await self._jetstream.publish(subject, msgspec.json.encode(template))
        return replace(
            archived,
            instances=instances[:step],
            further_pages=len(further),
            other_versions=tuple(template.version for template in archived.other_templates),
            other_templates=(),
        )

    async def _file_head(self, head: ArchivedJob) -> ArchiveCopy:
        job = head.job
        subject = f"{self._root}.job.{subjects.token(job.user)}.{subjects.token(job.name)}.{job.id}"
        return ArchiveCopy(subject, (await self._jetstream.publish(subject, msgspec.json.encode(head))).seq)

    async def holds(self, filed: ArchiveCopy) -> bool:
        message = await self._get(seq=filed.sequence)
        return message is not None and message.subject == filed.subject

    async def recall(self, user: str, reference: str) -> ArchivedJob | None:
        """A job by id, or that user's latest of that name, with all its instances and versions."""
        job_id = job_id_in(reference)
        which = f"{subjects.token(user)}.{subjects.token(reference)}.*" if job_id is None else f"*.*.{job_id}"
        if (message := await self._get(subject=f"{self._root}.job.{which}")) is None:
            return None
        archived = _decode(message)
        instances = list(archived.instances)
        for number in range(archived.further_pages):
            if (page := await self._get(subject=self._page_subject(archived.job.id, number))) is None:
                return None  # the stream is at its limit, and has begun to drop this job
            instances += msgspec.json.decode(page.data or b"", type=list[Instance])
        templates = []
        for version in archived.other_versions:
            if (kept := await self._get(subject=self._template_subject(archived.job.id, version))) is None:
                return None
            templates.append(msgspec.json.decode(kept.data or b"", type=Template))
        return replace(archived, instances=tuple(instances), other_templates=tuple(templates))

    async def scan(
        self, user: str | None, sequence: int, limit: int
    ) -> tuple[list[tuple[int, ArchivedJob]], int | None]:
        """Jobs from a stream sequence on, and the sequence to go on from if there may be more."""
        subject = f"{self._root}.job.{subjects.token(user) if user else '*'}.>"
        found: list[tuple[int, ArchivedJob]] = []
        for _ in range(limit):
            if (message := await self._get(seq=sequence, subject=subject, next=True)) is None:
                return found, None
            assert message.seq is not None
            found.append((message.seq, _decode(message)))
            sequence = message.seq + 1
        return found, sequence

    def _page_subject(self, job: int, number: int) -> str:
        return f"{self._root}.page.{job}.{number}"

    def _template_subject(self, job: int, version: int) -> str:
        return f"{self._root}.template.{job}.{version}"

    async def _get(
        self, seq: int | None = None, subject: str | None = None, next: bool = False
    ) -> RawStreamMsg | None:
        try:
            return await self._jetstream.get_msg(ARCHIVE_STREAM, seq=seq, subject=subject, next=next)
        except NotFoundError:
            return None


def _decode(message: RawStreamMsg) -> ArchivedJob:
    if (found := msgspec.json.decode(message.data or b"", type=_JobFormat).format) > FORMAT:
        raise msgspec.ValidationError(too_new("an archived job", found, FORMAT))
    return msgspec.json.decode(message.data or b"", type=ArchivedJob)
