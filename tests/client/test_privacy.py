"""What a private or deleted chat leaves on disk."""

import shutil

import msgpack
import pytest

from pyrite.client import Client
from pyrite.client.terminal.saved import SavedChat
from pyrite.client.terminal.talk import Talk
from pyrite.shared.service.home import Home
from support.running import service, wait_for
from support.terminal import client

CHAT = ("chat", "--temperature=0", "--max-tokens=4")
SECRET, PUBLIC = "my secret is 4711. " * 20, "a public question. " * 20


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path.resolve())


@pytest.fixture
def running(home, tiny_model):
    with service(tiny_model("granite_bf16"), root=home.root) as running:
        running.secret = bytes(msgpack.packb(Client(home).tokenize(SECRET)[20:50]))[3:]
        yield running


def leaks(running):
    """The files anywhere in the home that hold the secret, as text or as tokens."""
    files = {path: path.read_bytes() for path in running.home.root.rglob("*") if path.is_file()}
    return [path for path, data in files.items() if running.secret in data or b"is 4711" in data]


def chat(home, text):
    """The id of a new chat, once its KV cache is on disk."""
    assert client(home, *CHAT, text).returncode == 0
    id = SavedChat.load(home, "last").id
    wait_for(lambda: id in client(home, "cache").stdout, 30)
    return id


def test_a_private_chat_writes_nothing(home, running):
    id = chat(home, PUBLIC)
    assert client(home, *CHAT, "--no-save", SECRET).returncode == 0
    assert client(home, *CHAT, "--no-save", "--resume", id, SECRET).returncode == 0
    Client(home).chat(SECRET, max_tokens=4, save=False)
    assert Client(home).chat(SECRET, max_tokens=4, save=False).usage.cached_tokens > 64
    assert client(home, *CHAT, "--resume", id, "and then").returncode == 0
    Client(home).stop()
    assert not leaks(running)


@pytest.mark.parametrize("stopped", [False, True])
def test_delete_takes_the_kv_files_of_that_chat_only(home, running, stopped):
    kept, gone = chat(home, PUBLIC), chat(home, SECRET)
    assert {path.parent.name for path in leaks(running)} == {"chats", "prefixes"}
    for path in leaks(running):  # A process that is killed while it writes leaves such a file.
        if not path.name.startswith("."):
            shutil.copy(path, path.with_name(f".{path.name}.0badf00d"))
    if stopped:
        Client(home).stop()
    assert client(home, "delete", gone).returncode == 0
    if not stopped:
        assert Client(home).chat(SECRET, max_tokens=1, save=False).usage.cached_tokens < 64
    Client(home).stop()
    assert not leaks(running)
    assert kept in client(home, "cache").stdout


def test_files_of_unknown_origin_go_with_any_chat(home, running):
    id = chat(home, SECRET)
    Client(home).stop()
    shutil.rmtree(home.root / "prefixes-owners")  # which 0.2.0 did not write
    assert "unknown origin" in client(home, "cache").stdout
    client(home, "delete", id)
    assert not leaks(running)


@pytest.mark.parametrize("command", [("cache", "--clear"), ("delete", "--all")])
def test_everything_can_be_cleared(home, running, command):
    Client(home).chat(SECRET, max_tokens=4)
    wait_for(lambda: "other requests" in client(home, "cache").stdout, 30)
    assert client(home, *command).returncode == 0
    Client(home).stop()
    assert not leaks(running)
    assert "Nothing is kept" in client(home, "cache").stdout


def test_an_open_chat_does_not_come_back_and_leaves_no_cache(home, running):
    def talk(id):
        return Talk(Client(home), SavedChat.load(home, id), {"max_tokens": 4}, saves=True)

    def ask(talk, question, meanwhile=lambda: None):
        talk.ask(question, lambda text: None)
        meanwhile()
        talk.save()

    id = chat(home, PUBLIC)
    first, second = talk(id), talk(id)
    ask(first, "go on")
    ask(second, SECRET)
    assert second.chat.id != id
    client(home, "delete", second.chat.id)

    ask(first, SECRET, meanwhile=lambda: client(home, "delete", id))
    ask(first, SECRET)
    talk(chat(home, SECRET)).undo()
    Client(home).stop()
    assert not leaks(running)
