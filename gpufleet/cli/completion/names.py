"""The names that the fleet knows, as the caller could type them."""

from collections import Counter

from gpufleet.bus.caller import Fleet
from gpufleet.cli.connection import connected
from gpufleet.console.tables import Document
from gpufleet.schemas.gpu_names import model_of
from gpufleet.schemas.wire import ENDED

PAGE = {"limit": 1000}


async def known(source: str, context: str | None, current: str) -> list[str]:
    async with connected(context) as fleet:
        fleet.patience_s = 0
        if source == "live jobs":
            return job_words(await fleet.items("jobs", PAGE), fleet.user, current)
        if source == "jobs":
            return job_words(await _jobs(fleet), fleet.user, current)
        if source in ("services", "pools"):
            verb = "service-list" if source == "services" else "pool-list"
            return [each["name"] for each in await fleet.items(verb, PAGE)]
        machines = await fleet.items("machines", PAGE)
    if source == "machines":
        return [machine["name"] for machine in machines]
    gpus = [gpu for machine in machines for gpu in machine["gpus"]]
    if source == "gpus":
        return [f"{gpu['machine']}:{gpu['index']}" for gpu in gpus]
    return [model_of(model) for model in {gpu["model"] for gpu in gpus}]


async def _jobs(fleet: Fleet) -> list[Document]:
    """Everyone's live ones, and a page of the caller's own, ended ones too."""
    own = await fleet.call("jobs", PAGE | {"all": True, "user": fleet.user})
    return list({job["id"]: job for job in own["items"] + await fleet.items("jobs", PAGE)}.values())


def job_words(jobs: list[Document], user: str, current: str) -> list[str]:
    """A job's name if that would find it, else its id. After a digit, every id."""
    live = Counter(job["name"] for job in jobs if job["user"] == user and job["state"] not in ENDED)
    words = [job["id"] for job in jobs] if current.isdigit() else []
    for job in jobs:
        name = job["name"]
        findable = (job["user"] == user and live[name] <= 1) or job["kind"] == "service"
        # It would be a flag, or in fish, which never quotes a leading ~, somebody's home.
        is_text = typeable(name) and not name.startswith(("-", "~"))
        words.append(name if findable and is_text else job["id"])
    return words


def typeable(name: str) -> bool:
    return bool(name) and name.isprintable()
