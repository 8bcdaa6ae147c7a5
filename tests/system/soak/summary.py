"""What a soak prints at its end."""

from collections import Counter, defaultdict

from tests.system.soak.growth import describe

MAX_BREACHES_SHOWN = 8
_MEASURES = {"memory": "memory", "files": "open files", "data": "data in use", "file": "data file"}


def faults(done):
    by_kind = defaultdict(Counter)
    for kind, role in sorted(done):
        by_kind[kind][role] += 1
    rows = [f"\n{len(done)} faults"]
    for kind, roles in by_kind.items():
        split = ", ".join(f"{role} {count}" for role, count in roles.items() if role)
        rows.append(f"  {kind:13}{roles.total():4}  {split}".rstrip())
    return "\n".join(rows)


def work(states, counts, converged_in_s):
    rows = [f"{states.total()} jobs: " + ", ".join(f"{n} {state}" for state, n in states.most_common())]
    rows.append(", ".join(f"{count} {what}" for what, count in counts.items()))
    if converged_in_s is not None:
        rows.append(f"Drained and idle {converged_in_s:.0f} s after the load and the last fault ended")
    return "\n".join(rows)


def growth(trends):
    if not trends:
        return "\nGrowth is not judged in a run of less than 10 minutes."
    by_life = defaultdict(list)
    for trend in sorted(trends):
        by_life[trend.series.name, trend.series.life].append(trend)
    rows = ["\nThe median of each third, after the warm-up, of each life that was long enough"]
    for (name, _), its in by_life.items():
        cells = [f"{_MEASURES[trend.series.measure]} {describe(trend)}" for trend in its]
        rows.append(f"  {name:13}{its[0].span_s / 60:3.0f} min  {cells[0]:32}{cells[1]}")
    return "\n".join(rows)


def promises(breaches):
    rows = [""]
    for promise, found in breaches.items():
        rows.append(f"BROKEN  {promise} ({len(found)})" if found else f"held    {promise}")
        rows += [f"          {breach}" for breach in found[:MAX_BREACHES_SHOWN]]
    return "\n".join(rows)
