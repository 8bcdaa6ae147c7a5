"""`gpufleet secret set`, `secret list` and `secret remove`. None of them prints a value."""

import getpass
import sys
from typing import Annotated

from gpufleet.cli.connection import ContextFlag, JsonFlag, connected
from gpufleet.cli.flags import change
from gpufleet.cli.parameters import Argument
from gpufleet.console.tables import moment, print_json, print_result, print_table
from gpufleet.schemas.errors import BadUsage
from gpufleet.schemas.inputs.secrets import MAX_SECRET_BYTES

NameArgument = Annotated[str, Argument(metavar="NAME", help="The secret's name.")]


def secret_set(name: NameArgument, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Store a secret, from standard input or a prompt.

    One newline at its end is dropped. Jobs get it with --secret.
    """
    import asyncio

    change("secret-remove", name=name)  # refuses a bad name before the prompt
    value = _read_value(name)  # before the event loop, which would keep Ctrl-C from ending the prompt

    async def send() -> None:
        async with connected(context) as fleet:
            print_result(await fleet.set_secret(name, value), f"the secret {name} is set", as_json)

    asyncio.run(send())


async def secret_list(context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """List the names of your secrets."""
    async with connected(context) as fleet:
        secrets = await fleet.secrets()
    if as_json:
        print_json(secrets)
    else:
        print_table(["NAME", "SET"], [[each.name, moment(each.set_at)] for each in secrets])


async def secret_remove(name: NameArgument, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Remove a secret.

    Jobs that have it keep it until they end.
    """
    request = change("secret-remove", name=name)
    async with connected(context) as fleet:
        print_result(await fleet.remove_secret(**request), f"the secret {name} is removed", as_json)


def _read_value(name: str) -> str:
    try:
        if sys.stdin is None:
            raise EOFError
        if sys.stdin.isatty():
            return getpass.getpass(f"Value of {name}: ")
        if len(data := sys.stdin.buffer.read(MAX_SECRET_BYTES + 3)) > MAX_SECRET_BYTES + 2:
            raise BadUsage(f"a secret may have {MAX_SECRET_BYTES} bytes")
        return data.decode("utf-8-sig").removesuffix("\r\n" if data.endswith(b"\r\n") else "\n")
    except UnicodeError:
        raise BadUsage("the value is not UTF-8; save it as that, or if it is no text, use base64") from None
    except EOFError:
        raise BadUsage("no value was given") from None
