"""Jobs that were skipped: `why` names the cause, and `retry` with `downstream` revives them."""

import msgspec

from gpufleet.console.change_words import retried
from gpufleet.coordinator.core.api.verbs import downstream
from gpufleet.schemas.inputs.config import Limits
from gpufleet.schemas.messages.views import JobView
from tests.support.rig import Rig


def chain(rig, length, **request):
    jobs = [rig.submit(name="prepare")]
    for _ in range(length - 1):
        jobs.append(rig.submit(after_ok=jobs[-1], **request))
    return jobs


def test_why_names_the_job_that_failed_at_the_top_of_the_chain(rig):
    rig.add()
    first, *_, last = chain(rig, 4)
    rig.exit(first, 3)
    for job in (last, rig.submit(after_ok=last)):
        view = rig.call("why", job=job)
        assert view["skipped_for"] == first
        assert view["summary"].endswith(f"job {first} (prepare) failed: exit code 3")
    rig.call("retry", job=first)
    assert "has been retried since" in rig.call("why", job=last)["summary"]


def test_revived_jobs_wait_for_all_their_dependencies_again(rig):
    rig.add()
    first, second, third = chain(rig, 3)
    other = rig.submit()
    both, after_end = rig.submit(after_ok=[first, other]), rig.submit(after_ok=first, after_any=third)
    rig.exit(first, 1)
    assert rig.call("retry", job=first, downstream=True)["revived"] == [second, third, both, after_end]
    rig.elect()
    rig.advance(1)
    rig.exit(first)
    assert rig.states(second, third, both, after_end) == ["running", "pending", "pending", "pending"]
    rig.exit(second, 1)
    rig.exit(other)
    assert rig.states(third, both, after_end) == ["skipped", "running", "running"]
    assert rig.call("why", job=third)["skipped_for"] == second


def test_a_job_with_two_failed_dependencies_is_revived_with_the_second(rig):
    rig.add()
    first, second = rig.submit(), rig.submit()
    job = rig.submit(after_ok=[first, second])
    rig.exit(first, 1), rig.exit(second, 1)
    view = rig.call("retry", job=first, downstream=True)
    assert view["still_skipped"] == {job: f"it needed job {second} to succeed, which failed"}
    assert rig.call("retry", job=second, downstream=True)["revived"] == [job]


def test_another_users_job_stays_skipped_with_all_that_needs_it(rig):
    rig.add()
    first = rig.submit()
    of_bob = rig.submit("bob", after_ok=first)
    last = rig.submit(after_ok=of_bob)
    rig.exit(first, 1)
    view = rig.call("retry", job=first, downstream=True)
    assert (view["revived"], list(view["still_skipped"])) == ([], [of_bob, last])
    rig.exit(first)
    assert rig.call("retry", "admin", job=first, downstream=True)["revived"] == [of_bob, last]
    assert rig.states(first, of_bob, last) == ["succeeded", "running", "pending"]


def test_a_job_that_was_skipped_after_a_retry_can_be_retried(rig):
    rig.add()
    job, later = rig.submit(), rig.submit()
    rig.exit(job, 1)
    rig.call("retry", job=job, changes={"after_ok": later})
    rig.exit(later, 1)
    assert rig.call("retry", job=job, changes={"after_ok": None})["state"] == "running"


def test_nothing_is_retried_if_one_job_could_not_run(rig, monkeypatch):
    rig.add()
    rig.call("secret-set", name="TOKEN", value="x")
    first, second = chain(rig, 2)
    last = rig.submit(after_ok=second, secret="TOKEN")
    rig.exit(first, 1)
    rig.call("secret-remove", name="TOKEN")
    assert f"job {last} cannot be revived" in rig.refusal("retry", job=first, downstream=True).message
    monkeypatch.setattr(downstream, "MAX_DOWNSTREAM", 1)
    assert rig.refusal("retry", job=first, downstream=True).code == "too_large"


def test_revived_jobs_count_towards_their_users_limit_together():
    rig = Rig(limits=Limits(jobs_per_user=3))
    rig.add()
    first, _, _ = chain(rig, 3)
    rig.exit(first, 1)
    other = rig.submit()
    assert "jobs_per_user" in rig.refusal("retry", job=first, downstream=True).message
    rig.exit(other)
    assert len(rig.call("retry", job=first, downstream=True)["revived"]) == 2


def test_a_retry_without_downstream_leads_to_the_one_with_it(rig):
    def said(job, downstream=False):
        return retried(
            msgspec.convert(rig.call("retry", job=job, downstream=downstream), JobView), downstream
        )

    rig.add()
    first, second, third = chain(rig, 3)
    alone, command = rig.submit(), f"`gpufleet retry {first} --downstream`"
    rig.submit(after_any=alone)
    rig.exit(first, 1), rig.exit(alone, 1)
    assert command in said(first)[-1] and len(said(alone)) == 1
    rig.exit(first)
    assert rig.refusal("retry", job=third).message.endswith(
        f"job {first} to succeed, and was skipped; use {command}"
    )
    assert "retry" not in rig.refusal("update", job=first, changes={"time": "1h"}).message
    assert said(first, downstream=True) == [
        f"job {first} has succeeded already, so it does not run again",
        f"revived 2 skipped jobs: {second}, {third}",
    ]
    assert not rig.job(first)["caused_skips"]
