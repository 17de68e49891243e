"""`pyrite-client` against a running service, through pipes and a terminal."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pexpect
import pytest

from pyrite.client import Client
from pyrite.client.terminal.saved import SavedChat
from pyrite.shared.terminal.printable import printable
from support.running import wait_for
from support.terminal import CLIENT, client, environment, refused

CHAT = ("chat", "--temperature=0", "--max-tokens=12")


@pytest.fixture
def home(tiny_service):
    return tiny_service.home


def asked(home):
    return SavedChat.load(home, "last").questions


def test_only_the_answer_goes_to_standard_output(home, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")  # which cannot hold most answers
    turns = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "a\nb\n\nwhy"}]
    text = printable(Client(home).chat(turns, temperature=0, max_tokens=12).text)
    done = client(home, *CHAT, "--system=be brief", "why", input=b"\xef\xbb\xbfa\r\nb\r\n")
    assert done.stdout == text.removesuffix("\n") + "\n"
    client(home, *CHAT, "--resume", "last", "and", "then")
    client(home, *CHAT, "--resume", "say more")
    client(home, *CHAT, "--no-save", "secret")
    assert asked(home) == ["a\nb\n\nwhy", "and then", "say more"]


def test_input_that_cannot_be_answered(home):
    assert refused(client(home, "chat"), "empty")
    assert refused(client(home, "chat", "look", input=b"\x89PNG\0"), "binary")
    assert refused(client(home, "chat", input=os.urandom(100_000).hex().encode()), "too long")
    assert refused(client(home, "chat", "--resume", "typo"), "no chat")
    assert refused(client(home, "chat", "caf\udce9"), "not UTF-8")


def test_a_prompt_is_read_in_the_encoding_of_the_locale(home, tmp_path, monkeypatch):
    make = ["localedef", "-f", "ISO-8859-1", "-i", "POSIX", tmp_path / "latin"]
    if shutil.which("localedef"):
        subprocess.run(make, capture_output=True)
    if not (tmp_path / "latin" / "LC_CTYPE").exists():
        pytest.skip("a Latin-1 locale cannot be made here")
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    monkeypatch.setenv("LC_ALL", "latin")
    assert client(home, *CHAT, "caf\udce9").returncode == 0
    assert asked(home) == ["café"]


def test_an_idle_input_is_not_waited_for(home):
    idle, writer = os.pipe()
    assert client(home, *CHAT, "idle", stdin=idle, timeout=60).returncode == 0
    os.close(idle)
    os.close(writer)
    assert asked(home) == ["idle"]


def test_a_slow_pipeline_is_waited_for_and_a_closed_one_is_quiet(home):
    script = '(sleep 1.5; echo slow) | "$0" chat --temperature=0 why | head -c 1'
    done = subprocess.run(["sh", "-c", script, CLIENT], env=environment(home), capture_output=True)
    assert (len(done.stdout), done.stderr) == (1, b"")
    assert asked(home) == ["slow\n\nwhy"]
    assert wait_for(lambda: not Client(home).status().requests, 10)


def test_a_closed_standard_error_costs_no_answer(home):
    command = ["sh", "-c", '"$0" "$@" 2>&-', CLIENT, *CHAT, "hi"]
    done = subprocess.run(command, env=environment(home), input=b"", capture_output=True)
    assert done.returncode == 0 and done.stdout


def test_a_one_shot_chat_loads_no_heavy_library(home):
    command = [sys.executable, "-X", "importtime", CLIENT, *CHAT, "hi"]
    done = subprocess.run(
        command, env=environment(home), input=b"", capture_output=True, check=True
    )
    imported = set(re.findall(r"\| +(\w+)$", done.stderr.decode(), re.MULTILINE))
    assert "zmq" in imported
    assert not imported & {"rich", "prompt_toolkit", "numpy", "mlx", "huggingface_hub"}


def allow_ctrl_c():
    """A shell's background job, such as a CI run, inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def spawn(home, *arguments, program=CLIENT):
    env = environment(home) | {"PROMPT_TOOLKIT_NO_CPR": "1"}
    return pexpect.spawn(
        program,
        list(arguments),
        preexec_fn=allow_ctrl_c,
        env=env,
        encoding="utf-8",
        timeout=60,
        dimensions=(40, 120),
    )


def test_conversation(home):
    prompt = r"\x1b\[\?2004h"  # the line editor turns on bracketed paste
    with spawn(home, *CHAT) as terminal:
        for keys in ("one\\\rtwo\x1b\rthree\r", "taken back\r", "/undo\r", "more\r"):
            terminal.expect(prompt)
            terminal.send(keys)
        terminal.expect(r"tok/s · prompt \d+ tokens \((\d+) cached\)")
        assert int(terminal.match[1]) > 0
        terminal.expect(prompt)
        terminal.sendeof()
        terminal.expect(r"--resume (\w+)")
        assert SavedChat.load(home, terminal.match[1]).questions == ["one\ntwo\nthree", "more"]


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(home):
    with spawn(home, "chat", "--temperature=0") as terminal:
        terminal.expect(r"\x1b\[\?2004h")
        terminal.send("hi\r")
        terminal.expect(r"\x1b\[2K")  # the answer's line has been redrawn
        terminal.sendintr()
        terminal.expect("Stopped")
        terminal.expect(r"\x1b\[\?2004h")
        assert wait_for(lambda: not Client(home).status().requests, 10)
        assert [turn.role for turn in SavedChat.load(home, "last").turns] == ["user", "assistant"]


def test_ctrl_c_ends_a_loop_of_the_shell(home):
    loop = 'for i in 1 2; do "$0" chat --temperature=0 hi; done; echo went on'
    with spawn(home, "-c", loop, CLIENT, program="bash") as terminal:
        wait_for(lambda: Client(home).status().requests, 30)
        terminal.sendintr()
        terminal.expect(pexpect.EOF, timeout=10)
    assert terminal.signalstatus == signal.SIGINT


def test_an_empty_pipe_is_mentioned_and_an_answer_to_a_file_shows_progress(home, tmp_path):
    script = 'true | "$0" chat --temperature=0 hi > "$1"'
    with spawn(home, "-c", script, CLIENT, str(tmp_path / "answer"), program="sh") as terminal:
        terminal.expect("Standard input is empty")
        terminal.expect(r"Writing: \d+ tokens")
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
    assert (tmp_path / "answer").read_text()


def test_a_resumed_chat_shows_only_the_end_of_a_piped_file(home):
    client(home, *CHAT, "why", input=b"top\n" + b"x\n" * 30)
    with spawn(home, "chat", "--resume") as terminal:
        terminal.expect(r"\(25 earlier lines\)")
        terminal.expect("why")


def test_top(home):
    with spawn(home, "top") as terminal:
        for text in ("tok/s", "on disk", "trunk"):
            terminal.expect(text)
        terminal.send("q")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
