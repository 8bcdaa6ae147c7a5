"""Checks, just before a start, that the task will be able to listen on its booked port."""

import errno
import socket

from gpufleet.edge_agent.keeper.protocol import ProcessEnd


def check_free(port: int, fixed: bool) -> ProcessEnd | None:
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as probe:
                # Servers set this too, so connections left in TIME_WAIT do not count as use of the port.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("", port))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                continue  # as on a machine without IPv6
            problem = "is in use" if error.errno == errno.EADDRINUSE else "needs privileges"
            reason = f"port {port} {problem} on this machine"
            if fixed:
                reason += "; choose another, or --port auto"
            return ProcessEnd(cause="start_failed" if fixed else "refused", exit_code=None, reason=reason)
    return None
