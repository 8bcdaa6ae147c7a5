"""`gpufleet web` on a real fleet, with no browser: who is answered, and what can be asked."""

import base64
import signal

import psutil
import pytest

from gpufleet.live.web.server import STATIC
from schemas import agent_api, api
from tests.support.fleet import Fleet
from tests.support.waiting import until
from tests.web.dashboard import running


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), coordinators=1) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def job(fleet):
    job = fleet.submit("sh", "-c", "echo hello; exec sleep 600", name="train", gpus=1, env={"KEY": "s3cret"})
    fleet.task_pid(job)
    return job


@pytest.fixture(scope="module")
def web(fleet, job):
    with running(fleet) as web:
        yield web


def test_it_listens_on_loopback_and_the_token_is_in_no_process_list(web):
    process = psutil.Process(web.process.pid)
    listening = [tuple(each.laddr) for each in process.net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", web.place.port)]
    assert web.token not in str([process.cmdline(), process.environ()])
    assert process.children() == []


@pytest.mark.parametrize(("path", "body"), [("/api/fleet", None), ("/api/read/job", '{"job": "train"}')])
def test_data_needs_the_token_in_its_header(web, path, body):
    assert "train" in web.ask(path, web.bearer, body).body
    wrong = [{"Authorization": f"Bearer {token}"} for token in ("", web.token[:-1], web.token + "x", "\xff")]
    for headers in [{}, {"Cookie": f"token={web.token}"}, *wrong]:
        assert web.ask(path, headers, body).status == 403
    assert web.ask(f"{path}?token={web.token}", {}, body).status == 403
    assert web.ask(f"/static/..{path}", {}, body).status == 404


def test_the_page_needs_the_token_and_sets_no_cookie(web):
    page = web.ask(f"/?token={web.token}")
    assert (page.status, page.getheader("Set-Cookie")) == (200, None)
    assert page.body == (STATIC / "index.html").read_text()
    assert [web.ask(path).status for path in ("/", "/?token=", "/?token=%ff")] == [403] * 3


def test_another_sites_name_is_refused_even_with_the_token(web):
    assert web.ask("/api/fleet", web.bearer | {"Host": f"site.example:{web.place.port}"}).status == 403
    assert web.ask("/api/fleet", web.bearer | {"Host": "localhost:9000"}).status == 200


@pytest.mark.parametrize("path", ["/api/fleet", "/static/main.js", "/static/absent.js", "/"])
def test_every_answer_shuts_out_other_pages(web, path):
    headers = web.ask(path, web.bearer | {"Origin": "http://site.example"}).headers
    assert "default-src 'none'; script-src 'self';" in headers["Content-Security-Policy"]
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    assert headers["Referrer-Policy"] == "no-referrer"
    assert "Access-Control-Allow-Origin" not in headers


def test_only_the_pages_own_files_are_served(web):
    assert [web.ask(f"/static/{name}").status for name in ("../server.py", "..%2Fserver.py")] == [404, 404]


def test_only_verbs_that_read_are_passed_on(fleet, web, job):
    def is_refused(verb):
        return web.read(verb, {"job": job}).get("error", {}).get("code") == "forbidden"

    passed = {verb for verb in {*api.VERBS, *api.ALIASES, *agent_api.VERBS} if not is_refused(verb)}
    assert passed == {"job", "instances", "why", "usage", "logs", "log-tail"}
    assert fleet.job(job)["state"] == "running"


def test_a_jobs_environment_never_reaches_the_browser(fleet, web, job):
    assert "s3cret" in str(fleet.job(job))
    assert web.read("job", {"job": job})["name"] == "train"
    assert "s3cret" not in str([web.read("job", {"job": job}), web.overview()])


@pytest.mark.parametrize("body", ["{", "[]", "{}", '{"machine": 1}', '{"machine": "gpu1", "request": {}}'])
def test_a_bad_request_is_told_so(web, body):
    response = web.ask("/api/read/logs", web.bearer, body)
    assert response.status == 400
    assert "invalid_request" in response.body


def test_logs_are_read_with_the_callers_own_rights(fleet, web, job):
    request = {"machine": "gpu1", "request": {"instance": f"{job}-0"}}
    assert base64.b64decode(until(lambda: web.read("logs", request)["data"])) == b"hello\n"
    with running(fleet, "--context", fleet.user_file("ana")) as anas:
        assert anas.read("logs", request)["error"]["code"] == "forbidden"
        assert anas.ask("/api/fleet", web.bearer).status == 403
        anas.process.send_signal(signal.SIGINT)
        assert anas.process.wait(30) == 0
        assert "Traceback" not in anas.process.stderr.read()


def test_a_taken_port_is_named(fleet, web):
    done = fleet.cli("web", "--listen", web.place.netloc, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"cannot listen on {web.place.netloc}: the port is taken" in done.stderr


def test_a_reader_is_refused_and_gets_no_address(fleet):
    done = fleet.cli("web", "--context", fleet.user_file("wall", "reader"), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "wall may not" in done.stderr
