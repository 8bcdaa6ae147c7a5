"""The table of commands. A command's module is imported only when it is run, so each starts quickly."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Command(NamedTuple):
    """A typer-annotated function, plain or async. `machine drain` would be the function `machine_drain`."""

    name: str
    module: str
    group: str
    example: str  # what follows its name
    aliases: tuple[str, ...] = ()
    takes_command: bool = False  # its flags end at the first word that is not one
    needs_dashes: bool = False  # its flags follow a name, so only `--` can end them
    takes_negative: bool = False  # `-5` is an argument, and not a flag
    ends_as_job: bool = False  # its exit status is the job's, so its own failures are all 125

    def function(self) -> Callable[..., Any]:
        module = importlib.import_module(f"gpufleet.cli.{self.module}")
        function: Callable[..., Any] = getattr(module, self.name.replace(" ", "_").replace("-", "_"))
        return function


JOBS, FLEET, ADMIN = "Jobs", "The fleet", "Managing the fleet"
SERVICES, LOCAL, DAEMONS = "Services", "A fleet on this machine", "Daemons"
COMMANDS = [
    Command(
        "run", "submitting", JOBS, "--gpus a100:2 -- python train.py", takes_command=True, ends_as_job=True
    ),
    Command("submit", "submitting", JOBS, "--name train --gpus 1 -- python train.py", takes_command=True),
    Command("plan", "planning", JOBS, "--fleet fleet.yaml --nodes 2 --gpus a100:8", takes_command=True),
    Command("jobs", "jobs", JOBS, "--all"),
    Command("job", "jobs", JOBS, "12"),
    Command("instances", "jobs", JOBS, "train"),
    Command("why", "planning", JOBS, "train"),
    Command("wait", "jobs", JOBS, "train && echo trained", ends_as_job=True),
    Command("stop", "jobs", JOBS, "12", aliases=("cancel",)),
    Command("retry", "requeuing", JOBS, "train --memory 32G", needs_dashes=True),
    Command("priority", "requeuing", JOBS, "train -5", takes_negative=True),
    Command("logs", "logs", JOBS, "train --tail 20 --follow"),
    Command("fetch", "fetch", JOBS, "train model.pt --into results"),
    Command("clean", "fetch", JOBS, "train"),
    Command("exec", "executing", JOBS, "train --time 30s -- nvidia-smi", ends_as_job=True),
    Command("usage", "usage", JOBS, "train --since 15m"),
    Command(
        "service create",
        "services",
        SERVICES,
        "chat --gpus 1 --ready http:/health -- serve {port}",
        needs_dashes=True,
    ),
    Command("service list", "registry", SERVICES, "--model-id llama-3"),
    Command("service endpoints", "registry", SERVICES, "chat --ready"),
    Command("service add", "services", SERVICES, "chat --count 1 --strategy each"),
    Command("service scale", "services", SERVICES, "chat 4 --wait"),
    Command("service remove-instance", "services", SERVICES, "chat 12-0 12-3"),
    Command("service autoscale", "services", SERVICES, "chat --min 2 --max 8"),
    Command("service update", "updating", SERVICES, "chat --canary 1 --env MODE=fast", needs_dashes=True),
    Command("service rollback", "updating", SERVICES, "chat"),
    Command("service restart", "updating", SERVICES, "chat"),
    Command("service pause", "services", SERVICES, "chat"),
    Command("service resume", "services", SERVICES, "chat --wait"),
    Command("service delete", "services", SERVICES, "chat"),
    Command("status", "fleet", FLEET, "--json"),
    Command("machines", "fleet", FLEET, "gpu1.lab", aliases=("nodes",)),
    Command("gpus", "health", FLEET, "--json"),
    Command("web", "web", FLEET, "--listen 127.0.0.1:8000"),
    Command("top", "top", FLEET, "h100 --sort free"),
    Command("warnings", "health", FLEET, "--json"),
    Command("doctor", "doctor", FLEET, "--json"),
    Command("telemetry", "telemetry", FLEET, "--machine gpu1.lab --count 1 --json"),
    Command("decode", "decode", FLEET, "< sample.msgpack"),
    Command("report", "report", FLEET, "--by job --since 30d --csv"),
    Command("exporter", "exporter", FLEET, "--listen 127.0.0.1:9847"),
    Command("machine drain", "draining", ADMIN, "gpu1.lab --deadline 2h --wait"),
    Command("machine resume", "draining", ADMIN, "gpu1.lab"),
    Command("machine remove", "draining", ADMIN, "gpu1.lab"),
    Command("gpu quarantine", "health", ADMIN, "gpu1.lab:3 --reason 'fan is loud'"),
    Command("gpu clear", "health", ADMIN, "gpu1.lab:3"),
    Command("pool set", "policies", ADMIN, "default policy=fewest-jobs max_jobs_per_gpu=2"),
    Command("pool list", "policies", ADMIN, "--json"),
    Command("quota set", "policies", ADMIN, "ana --gpus a100:4 --gpus 8"),
    Command("quota list", "policies", ADMIN, "--json"),
    Command("alias set", "policies", ADMIN, "big 'a100|h100'"),
    Command("alias remove", "policies", ADMIN, "big"),
    Command("alias list", "policies", ADMIN, "--json"),
    Command("backup", "backups", ADMIN, "/var/backups/fleet.backup"),
    Command("restore", "backups", ADMIN, "/var/backups/fleet.backup"),
    Command("release", "backups", ADMIN, "--all"),
    Command("up", "local", LOCAL, "--detach --simulate fleet.yaml"),
    Command("down", "local", LOCAL, "--dir ./fleet"),
    Command("user add", "users", LOCAL, "ana --role user --output ana.json"),
    Command("user remove", "users", LOCAL, "ana"),
    Command("demo", "local", LOCAL, ""),
    Command("completion", "completing", "Your shell", "bash"),
    Command("coordinator", "daemons", DAEMONS, "--config /etc/gpufleet/coordinator.yaml"),
    Command("agent", "daemons", DAEMONS, "--config /etc/gpufleet/agent.yaml"),
    Command("keeper", "daemons", DAEMONS, "--state-dir /var/lib/gpufleet"),
]


def find(words: Sequence[str]) -> tuple[Command, list[str]] | None:
    """The command that the words start with, and the words after its name."""
    for command in COMMANDS:
        for name in map(str.split, (command.name, *command.aliases)):
            if list(words[: len(name)]) == name:
                return command, list(words[len(name) :])
    return None


def overview(commands: Sequence[Command]) -> str:
    """The text of `gpufleet --help`."""
    import textwrap

    lines = [
        "Usage: gpufleet [--context FILE|NAME] [--json] COMMAND [ARGS]...",
        "",
        "  Runs tasks and services on a fleet of GPU machines.",
    ]
    titles = {command: ", ".join((command.name, *command.aliases)) for command in commands}
    width = max(map(len, titles.values()))
    for group in dict.fromkeys(command.group for command in commands):
        lines += ["", f"{group}:"]
        for command in commands:
            if command.group == group:
                summary = (command.function().__doc__ or "").strip().partition("\n")[0]
                title = f"  {titles[command]:{width}}  "
                lines += textwrap.wrap(summary, 80, initial_indent=title, subsequent_indent=" " * len(title))
    first = f"{commands[0].name} {commands[0].example}"
    examples = ["up --detach", "run --gpus 1 -- nvidia-smi"] if commands == COMMANDS else [first]
    lines += [
        "",
        "Example:",
        *(f"  gpufleet {example}" for example in examples),
        "",
        "`gpufleet COMMAND --help` explains a command. `--version` prints the version.",
    ]
    return "\n".join(lines)
