"""How the client joins the pages of a list of jobs."""

from gpufleet.client.jobs.listing import read_jobs


class Pages:
    """Answers each call with the next page of ids."""

    def __init__(self, *pages):
        self.pages, self.aboves = list(pages), []

    async def call(self, _verb, request):
        self.aboves.append(request.get("above"))
        return {
            "items": [{"id": str(job)} for job in self.pages.pop(0)],
            "next": "on" if self.pages else None,
        }


async def test_a_job_on_two_pages_is_listed_once_in_order():
    jobs, _ = await read_jobs(Pages([10], [9, 10]), {}, None, newest_first=False)
    assert jobs == [{"id": "9"}, {"id": "10"}]


async def test_once_the_limit_is_reached_only_newer_jobs_are_asked_for():
    pages = Pages([7], [3, 2], [9], [])
    jobs, _ = await read_jobs(pages, {}, 2, newest_first=True)
    assert (jobs, pages.aboves) == ([{"id": "9"}, {"id": "7"}], [None, None, 3, 7])
