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
        module = importlib.import_module(f"gpufleet.cli.commands.{self.module}")
        function: Callable[..., Any] = getattr(module, self.name.replace(" ", "_").replace("-", "_"))
        return function


JOBS, FLEET, ADMIN = "Jobs", "The fleet", "Managing the fleet"
SERVICES, LOCAL, DAEMONS = "Services", "A fleet on this machine", "Daemons"
COMMANDS = [
    Command(
        "run", "jobs.submit", JOBS, "--gpus a100:2 -- python train.py", takes_command=True, ends_as_job=True
    ),
    Command("submit", "jobs.submit", JOBS, "--name train --gpus 1 -- python train.py", takes_command=True),
    Command("plan", "jobs.plan", JOBS, "--fleet fleet.yaml --nodes 2 --gpus a100:8", takes_command=True),
    Command("jobs", "jobs.status", JOBS, "--all"),
    Command("job", "jobs.status", JOBS, "12"),
    Command("instances", "jobs.status", JOBS, "train"),
    Command("why", "jobs.plan", JOBS, "train"),
    Command("wait", "jobs.status", JOBS, "train && echo trained", ends_as_job=True),
    Command("stop", "jobs.status", JOBS, "12", aliases=("cancel",)),
    Command("retry", "jobs.retry", JOBS, "train --memory 32G", needs_dashes=True),
    Command("priority", "jobs.retry", JOBS, "train -5", takes_negative=True),
    Command("logs", "jobs.logs", JOBS, "train --tail 20 --follow"),
    Command("fetch", "jobs.fetch", JOBS, "train model.pt --into results"),
    Command("clean", "jobs.fetch", JOBS, "train"),
    Command("exec", "jobs.exec", JOBS, "train --time 30s -- nvidia-smi", ends_as_job=True),
    Command("usage", "jobs.usage", JOBS, "train --since 15m"),
    Command(
        "service create",
        "services.lifecycle",
        SERVICES,
        "chat --gpus 1 --ready http:/health -- serve {port}",
        needs_dashes=True,
    ),
    Command("service list", "services.registry", SERVICES, "--model-id llama-3"),
    Command("service endpoints", "services.registry", SERVICES, "chat --ready"),
    Command("service add", "services.lifecycle", SERVICES, "chat --count 1 --strategy each"),
    Command("service scale", "services.lifecycle", SERVICES, "chat 4 --wait"),
    Command("service remove-instance", "services.lifecycle", SERVICES, "chat 12-0 12-3"),
    Command("service autoscale", "services.lifecycle", SERVICES, "chat --min 2 --max 8"),
    Command(
        "service update", "services.update", SERVICES, "chat --canary 1 --env MODE=fast", needs_dashes=True
    ),
    Command("service rollback", "services.update", SERVICES, "chat"),
    Command("service restart", "services.update", SERVICES, "chat"),
    Command("service pause", "services.lifecycle", SERVICES, "chat"),
    Command("service resume", "services.lifecycle", SERVICES, "chat --wait"),
    Command("service delete", "services.lifecycle", SERVICES, "chat"),
    Command("status", "fleet.machines", FLEET, "--json"),
    Command("machines", "fleet.machines", FLEET, "gpu1.lab", aliases=("nodes",)),
    Command("gpus", "fleet.gpus", FLEET, "--json"),
    Command("web", "fleet.web", FLEET, "--listen 127.0.0.1:8000"),
    Command("top", "fleet.top", FLEET, "h100 --sort free"),
    Command("warnings", "fleet.gpus", FLEET, "--json"),
    Command("doctor", "fleet.doctor", FLEET, "--json"),
    Command("telemetry", "fleet.telemetry", FLEET, "--machine gpu1.lab --count 1 --json"),
    Command("decode", "fleet.decode", FLEET, "< sample.msgpack"),
    Command("report", "fleet.report", FLEET, "--by job --since 30d --csv"),
    Command("exporter", "fleet.exporter", FLEET, "--listen 127.0.0.1:9847"),
    Command("machine drain", "fleet.drain", ADMIN, "gpu1.lab --deadline 2h --wait"),
    Command("machine resume", "fleet.drain", ADMIN, "gpu1.lab"),
    Command("machine remove", "fleet.drain", ADMIN, "gpu1.lab"),
    Command("gpu quarantine", "fleet.gpus", ADMIN, "gpu1.lab:3 --reason 'fan is loud'"),
    Command("gpu clear", "fleet.gpus", ADMIN, "gpu1.lab:3"),
    Command("pool set", "fleet.policies", ADMIN, "default policy=fewest-jobs max_jobs_per_gpu=2"),
    Command("pool list", "fleet.policies", ADMIN, "--json"),
    Command("quota set", "fleet.policies", ADMIN, "ana --gpus a100:4 --gpus 8"),
    Command("quota list", "fleet.policies", ADMIN, "--json"),
    Command("alias set", "fleet.policies", ADMIN, "big 'a100|h100'"),
    Command("alias remove", "fleet.policies", ADMIN, "big"),
    Command("alias list", "fleet.policies", ADMIN, "--json"),
    Command("backup", "host.backups", ADMIN, "/var/backups/fleet.backup"),
    Command("restore", "host.backups", ADMIN, "/var/backups/fleet.backup"),
    Command("release", "host.backups", ADMIN, "--all"),
    Command("up", "host.local", LOCAL, "--detach --simulate fleet.yaml"),
    Command("down", "host.local", LOCAL, "--dir ./fleet"),
    Command("user add", "host.users", LOCAL, "ana --role user --output ana.json"),
    Command("user remove", "host.users", LOCAL, "ana"),
    Command("demo", "host.local", LOCAL, ""),
    Command("completion", "host.completion", "Your shell", "bash"),
    Command("coordinator", "host.daemons", DAEMONS, "--config /etc/gpufleet/coordinator.yaml"),
    Command("agent", "host.daemons", DAEMONS, "--config /etc/gpufleet/agent.yaml"),
    Command("keeper", "host.daemons", DAEMONS, "--state-dir /var/lib/gpufleet"),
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
