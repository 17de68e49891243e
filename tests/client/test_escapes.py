"""No text from outside reaches the terminal with its escape codes."""

import json
import shutil
import subprocess

import pytest

from pyrite.shared.service import control
from pyrite.shared.service.home import Home
from support.terminal import CLIENT, client, environment

ESCAPES = "\x1b]0;title\x07\x9b2J"


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path.resolve() / "home")
    yield home
    control.stop(home)


def shown(done):
    text = done.stdout + done.stderr
    assert "title" in text and not set(text) & set("\x1b\x07\x9b"), done
    return text


def test_a_template_a_folder_and_a_file(home, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("granite_bf16"), tmp_path / f"model{ESCAPES}")
    config = json.loads((model / "tokenizer_config.json").read_text())
    config["chat_template"] = (
        "{% if messages[-1].content == 'boom' %}"
        f"{{{{ raise_exception('{ESCAPES}') }}}}{{% endif %}}{config['chat_template']}"
    )
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (home.folder("chats") / f"{ESCAPES}.json").touch()
    shown(client(home, "start", "--model", model))
    for command in (["chat", "boom"], ["status"], ["logs"], ["chats"], ["stop", ESCAPES]):
        shown(client(home, *command))
    assert json.loads(shown(client(home, "status", "--json")))["model"] == str(model.resolve())
    shown(client(home, "start", "--model", model / "config.json"))
    assert "\x1b" not in home.log.read_text()


def test_an_old_log_is_followed_across_a_rotation(home):
    home.log.write_text(f"first\n{ESCAPES}\n")
    assert "first" not in shown(client(home, "logs", "-n1"))
    command = [CLIENT, "logs", "-f", "-n1"]
    with subprocess.Popen(command, env=environment(home), stdout=subprocess.PIPE) as follower:
        try:
            assert follower.stdout.readline().decode().startswith("␛]0;title")
            with home.log.open("a") as log:
                log.write("last\n")
            home.log.rename(home.log.with_suffix(".1"))
            home.log.write_text("new\n")
            assert [follower.stdout.readline() for _ in "ab"] == [b"last\n", b"new\n"]
        finally:
            follower.kill()
