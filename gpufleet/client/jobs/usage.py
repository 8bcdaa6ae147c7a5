"""Builds the query for usage history."""

from gpufleet.client.values import Document, given
from gpufleet.schemas.inputs.reader import InputError, read
from gpufleet.schemas.messages.api import AskUsage
from gpufleet.schemas.messages.history import parse_moment

STEPPED_PAGE = 8  # instances share a page's points, so a small page can keep a finer step


def usage_query(keywords: Document) -> AskUsage:
    """A time without a zone is in the caller's zone, which the leader does not know."""
    keys = given(keywords)
    for key in ("since", "until"):
        try:
            if isinstance(keys.get(key), str):
                keys[key] = parse_moment(keys[key], local=True)
        except ValueError as error:
            raise InputError((key,), str(error)) from None
    return read(AskUsage, keys | {"limit": STEPPED_PAGE if "step" in keys else None})
