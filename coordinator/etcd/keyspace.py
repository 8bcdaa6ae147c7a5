"""The keys in etcd, and how records are encoded."""

import msgspec

from gpufleet.schemas.records import Instance, Record

encode_record = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode


def decode_record(encoded: bytes) -> Record:
    record: Record = _decode(encoded)
    # Releases before `stop_cause` told a rank that was stopped with its peers only by this text.
    if (
        type(record) is Instance
        and not record.stop_cause
        and (record.stop_as and (record.reason or "").startswith("stopped with rank"))
    ):
        return msgspec.structs.replace(record, stop_cause="peer_ended")
    return record


class Keyspace:
    def __init__(self, prefix: str) -> None:
        self.root = prefix.rstrip("/").encode() + b"/"
        self.format = self.root + b"format"  # a plain number, which any version can read
        self.election = self.root + b"election/"  # the keys that are attached to leases
        self.leader = self.election + b"leader"
        self.coordinators = self.election + b"coordinators/"
        self.commit = self.root + b"commit"  # the commit mark, which names the last transaction
        self.staged = self.root + b"staged/"  # the parts of a commit that needs several transactions
        self.sealed = self.root + b"sealed"  # present once all parts are staged, so the commit counts
        self.records = self.root + b"records/"
