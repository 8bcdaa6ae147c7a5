"""What the service commands send, and what they refuse to."""

import pytest

from gpufleet.cli.app import Invocation
from tests.support.checkout import CHECKOUT
from tests.support.requests import build_request, build_service, changes

VLLM = CHECKOUT / "examples" / "vllm.yaml"


def test_the_example_is_a_service_that_inherits_nothing():
    request = build_service(None, {}, VLLM)
    assert (request["name"], request["ready"], request["ready_timeout"]) == ("chat", "http:/health", 1200)
    assert "{port}" in request["command"] and request["model_id"] in request["command"]
    assert "workdir" not in request and request["env"].keys() == {"HF_HOME"}


def test_an_update_sends_only_what_was_given_even_if_that_is_a_default():
    assert changes({"ready_timeout": "15m", "memory": None}) == {"ready_timeout": 900}
    from_file = changes({"env": ["A=1"], "memory": "1G"}, VLLM)
    assert (from_file["memory"], from_file["env"].keys()) == (2**30, {"HF_HOME", "A"})
    assert "cpu_mode" not in from_file


def test_a_task_may_choose_what_silence_does():
    assert build_request(["true"], {"on_silence": "replace"})["on_silence"] == "replace"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("create chat serve --port 80", "with the `--`"),
        ("update chat now", "with the `--`"),
        ("create --gpus 1 -- serve", "with the `--`"),
        ("create --gpus 1", "needs a name"),
        ("create chat", "no command"),
        ("create 12 -- serve", "all digits"),
        ("create chat --ready /health -- serve", "http:/PATH"),
        ("create chat --time 1h -- serve", "--time"),
        ("update chat --canary 1", "nothing to change"),
        ("update chat --update-strategy slow --mem 1G", "rolling"),
        ("scale chat many", "many"),
        ("autoscale chat --min 1", "--max"),
        ("autoscale chat --off --max 2", "--off alone"),
        ("autoscale chat --min 3 --max 2", "more than max"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_sent(line, message, capsys):
    assert Invocation(["service", *line.split()]).run() == 2
    assert message in capsys.readouterr().err
