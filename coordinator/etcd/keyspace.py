"""Where things lie in etcd, and how records are encoded."""

import msgspec

from gpufleet.schemas.records import Record

encode_record = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode


class Keyspace:
    def __init__(self, prefix: str) -> None:
        self.root = prefix.rstrip("/").encode() + b"/"
        self.format = self.root + b"format"  # a plain number, which any version can read
        self.election = self.root + b"election/"  # all that hangs on leases
        self.leader = self.election + b"leader"
        self.coordinators = self.election + b"coordinators/"
        self.commit = self.root + b"commit"  # names the last transaction
        self.staged = self.root + b"staged/"  # the parts of a commit that needs several transactions
        self.sealed = self.root + b"sealed"  # present from the moment that such a commit counts
        self.records = self.root + b"records/"
