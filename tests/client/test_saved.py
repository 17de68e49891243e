import errno
import os

import pytest
from click.testing import CliRunner

from pyrite.client.cli import main
from pyrite.client.terminal.saved import SavedChat
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Turn
from pyrite.shared.service.home import Home


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRITE_HOME", str(tmp_path))
    return Home.default()


def saved(home, question):
    chat = SavedChat(home)
    chat.turns = [Turn("user", question), Turn("assistant", "ça va")]
    chat.save()
    return chat


def test_a_chat_comes_back_and_is_private(home):
    os.utime(saved(home, "old").path, (1, 1))
    chat = saved(home, "new")
    assert SavedChat.load(home, "last").turns == chat.turns
    assert chat.path.stat().st_mode & 0o777 == 0o600


def test_two_terminals_on_one_chat_lose_nothing(home):
    id = saved(home, "shared").id
    copies = {text: SavedChat.load(home, id) for text in ("left", "right")}
    for text, chat in copies.items():
        chat.turns.append(Turn("user", text))
        chat.save()
    for text, chat in copies.items():
        assert SavedChat.load(home, chat.id).questions == ["shared", text]


def test_taking_back_a_chat_spares_what_another_terminal_added(home):
    mine = saved(home, "shared")
    theirs = SavedChat.load(home, mine.id)
    theirs.turns.append(Turn("user", "more"))
    theirs.save()
    mine.discard()
    assert SavedChat.load(home, mine.id).questions == ["shared", "more"]
    theirs.discard()
    assert not theirs.path.exists()


def test_a_full_disk_keeps_the_earlier_copy(home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    chat = saved(home, "kept")
    chat.turns.append(Turn("user", "lost"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PyriteError, match="No space left"):
        chat.save()
    assert SavedChat.load(home, chat.id).questions == ["kept"]
    assert list(chat.path.parent.iterdir()) == [chat.path]


@pytest.mark.parametrize(
    ("data", "message"), [(b'{"version":1,"tur', "damaged"), (b'{"version":2}', "Upgrade")]
)
def test_an_unreadable_chat_affects_no_other(home, data, message):
    good, bad = saved(home, "good\x1b[2J"), saved(home, "bad")
    bad.path.write_bytes(data)
    with pytest.raises(PyriteError, match=message):
        SavedChat.load(home, bad.id)
    listing = CliRunner().invoke(main, ["chats"]).stdout
    assert "good␛[2J" in listing and "cannot be read" in listing
    CliRunner().invoke(main, ["delete", bad.id])
    assert good.path.exists() and not bad.path.exists()


def test_delete_removes_nothing_if_an_id_is_wrong(home):
    chat = saved(home, "kept")
    (home.root / "last.json").touch()
    for arguments in ([], [chat.id, "../last"], [chat.id, "--all"]):
        assert CliRunner().invoke(main, ["delete", *arguments]).exit_code == 1
    assert chat.path.exists() and (home.root / "last.json").exists()
    CliRunner().invoke(main, ["delete", "--all"])
    assert not chat.path.exists()
