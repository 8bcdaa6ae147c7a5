"""Services and their updates in words."""

from gpufleet.console.tables import Document
from gpufleet.name_lists import some
from gpufleet.schemas.units import format_duration, plural
from gpufleet.schemas.wire import ENDED


def under_way(update: Document) -> bool:
    return update["state"] in ("running", "rolling_back")


def readiness(job: Document) -> str:
    """While a replacement is ready beside the instance that it replaces, more are ready than are wanted."""
    service = job["service"]
    return f"{min(service['ready'], service['size'])}/{service['size']}"


def remarks(job: Document) -> list[str]:
    """Whatever keeps a service from being simply as it was asked for."""
    service = job["service"]
    found = [job["reason"]] if job["reason"] else []
    if service["updates"] and (update := service["updates"][-1])["state"] != "succeeded":
        found.append(f"{update['kind']} {update['state'].replace('_', ' ')}")
    if unknown := job["counts"].get("unknown"):
        found.append(f"{unknown} on silent machines")
    if service["short_machines"]:
        found.append(f"short on {plural(len(service['short_machines']), 'machine')}")
    if why := hindrance(job):
        found.append(why)
    return found


def hindrance(job: Document) -> str | None:
    """Why an instance that is needed does not serve, such as its check's answer or a crash.

    One that is being retired is not ready either, so this takes the newest, and none if enough serve.
    """
    service = job["service"]
    is_short, is_updating = service["ready"] < service["size"], any(map(under_way, service["updates"]))
    for each in reversed(job["instances"]):
        is_needed = is_short or (is_updating and each["version"] == service["version"])
        if is_needed and each["state"] in ("starting", "running") and not each["ready"]:
            return None if each["reason"] in (None, "starting") else f"{each['id']}: {each['reason']}"
    return None


def condition(job: Document) -> str:
    """Such as `2/3 ready, update running`."""
    return ", ".join([f"{readiness(job)} ready", *remarks(job)])


def autoscaling(policy: Document) -> str:
    return (
        f"{policy['min']} to {policy['max']} instances, for {policy['target']:g}% GPU utilization, "
        f"with a cooldown of {format_duration(policy['cooldown'])}"
    )


def service_fields(job: Document) -> list[tuple[str, object]]:
    """What `job` shows of a service."""
    if not (service := job.get("service")):
        return []
    request, before = job["request"], service["previous_version"]
    return [
        ("model", job["model_id"]),
        ("version", f"{service['version']}" + (f" (before: {before})" if before else "")),
        ("ready", None if job["state"] in ENDED else readiness(job)),
        ("check", request.get("ready")),
        ("standing", f"{request.get('count') or 1} on each machine" if request.get("standing") else None),
        ("short on", some(service["short_machines"])),
        ("autoscale", service["autoscale"] and autoscaling(service["autoscale"])),
        ("update", update_line(service["updates"][-1]) if service["updates"] else None),
    ]


def update_line(update: Document) -> str:
    what = update["kind"] + ("" if update["kind"] == "restart" else f" to version {update['to_version']}")
    how = {
        "running": f"is under way, {update['done']}/{update['total']} done",
        "rolling_back": f"is going back to version {update['from_version']}",
        "cancelled": "was cancelled",
    }.get(update["state"], update["state"])
    return f"the {what} {how}" + (f": {update['reason']}" if update["reason"] else "")


def update_news(before: Document | None, update: Document) -> list[str]:
    """What has happened between two looks at an update. Its outcome is left to the caller."""

    def fresh(key: str) -> list[str]:
        known = set(before[key]) if before else set()
        return [name for name in update[key] if name not in known]

    lines = []
    if under_way(update) and (before is None or update_line(before) != update_line(update)):
        lines.append(update_line(update))
    if (stopped := fresh("stopped_first")) and update["kind"] != "restart":
        lines.append(f"stopped first, so with a gap in service: {some(stopped)}")
    if deferred := fresh("deferred"):
        lines.append(f"deferred until their silent machines return: {some(deferred)}")
    canaries_are_up = update["canary_passes_at"] and not (before and before["canary_passes_at"])
    if canaries_are_up and update["state"] == "running":
        lines.append(
            f"the canaries are ready, and must stay up for {format_duration(update['pace']['canary_time'])}"
        )
    return lines
