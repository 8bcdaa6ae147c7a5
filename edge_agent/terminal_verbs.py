"""Passes terminal requests on to the keeper, which holds the terminals."""

import base64
import re
from pathlib import Path

from gpufleet.edge_agent import exec_verbs
from gpufleet.edge_agent.core.state import Membership
from gpufleet.edge_agent.keeper.protocol import TerminalOrder
from gpufleet.edge_agent.logs import log_reader
from gpufleet.edge_agent.storage.state_dir import exec_dir
from gpufleet.schemas.messages.agent_api import WINDOW_VARIABLE, HangUp, ReadTerminal, Window, WriteTerminal
from gpufleet.schemas.messages.link import Spec

MAX_WAIT_S = 30.0


def first_window(spec: Spec) -> list[int] | None:
    """The terminal's initial rows and columns, which the command may read before its caller attaches."""
    if not spec.terminal:
        return None
    given = re.fullmatch(r"([0-9]{1,4})x([0-9]{1,4})", spec.env.get(WINDOW_VARIABLE, ""))
    return [int(given[1]), int(given[2])] if given else [Window().rows, Window().columns]


async def serve(
    request: ReadTerminal | WriteTerminal | HangUp, user: str, membership: Membership, directory: Path
) -> object:
    log_reader.check_instance(request.instance)
    if request.request_id is None:
        place = log_reader.instance_dir(directory, membership.fleet, request.instance)
        attempt = request.attempt
    else:
        key = exec_verbs.key_of(membership, user, request.instance, request.request_id)
        place, attempt = exec_dir(directory, key), 0
    admin = user in membership.admins
    order = TerminalOrder(op="hang_up", log_dir=str(place), attempt=attempt, user=user, admin=admin, wait_s=0)
    if not isinstance(request, HangUp):
        order["offset"], order["wait_s"] = request.offset, min(request.wait, MAX_WAIT_S)
    if isinstance(request, ReadTerminal):
        order["op"], order["patience_s"] = "read", request.patience
    elif isinstance(request, WriteTerminal):
        order["op"], order["last"] = "write", request.last
        order["data"] = base64.b64encode(request.data).decode()
        if request.window:
            order["window"] = [request.window.rows, request.window.columns]
    return await exec_verbs.exchange(directory, order, request.instance, order["wait_s"])
