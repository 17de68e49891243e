from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrite.shared.errors import PyriteError
from pyrite.shared.service import notices
from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import KEYS, Settings, check_flags, load_settings, remember


@pytest.fixture
def home(tmp_path, monkeypatch):
    for key in KEYS:
        monkeypatch.delenv(f"PYRITE_{key.upper()}", raising=False)
    return Home(tmp_path)


def test_each_source_overrides_the_one_before(home, monkeypatch):
    assert load_settings(home) == Settings()
    remember(home, {"model": "a/b", "memory": 1, "workers": 3})
    assert load_settings(home) == Settings(model="a/b", memory=1, workers=3)
    home.settings.write_text('memory = "2GB"')
    assert load_settings(home) == Settings(model="a/b", memory=2 * 10**9, workers=3)
    monkeypatch.setenv("PYRITE_MEMORY", "3MiB")
    assert load_settings(home, memory=None).memory == 3 << 20
    assert load_settings(home, memory="4kB").memory == 4000


def test_a_remembered_budget_stays_with_its_model(home):
    remember(home, {"model": "a/b", "memory": 1})
    assert load_settings(home, model="a/b").memory == 1
    home.settings.write_text('model = "c/d"')
    assert load_settings(home) == Settings(model="c/d")


def test_every_flag_outlasts_later_starts(home, monkeypatch):
    monkeypatch.setenv("PYRITE_API_KEY", "a-secret-key")
    flags = dict(model="a/b", memory=1, context=64, workers=2, backend="cpu", port=0, host="::")
    remember(home, flags)
    remember(home, {"model": "a/b", "context": None})
    assert load_settings(home) == Settings(**flags, api_key="a-secret-key")
    assert notices.at_start(home, {}) == []
    assert b"a-secret-key" not in home.last_start.read_bytes()

    monkeypatch.delenv("PYRITE_API_KEY")
    assert load_settings(home, model="c/d") == Settings("c/d", workers=2, backend="cpu", port=0)
    [notice] = notices.at_start(home, {"model": "c/d"})
    assert "--memory 1B --context 64 --host :: PYRITE_API_KEY" in notice


def test_a_misspelt_variable_is_pointed_out(home, monkeypatch):
    monkeypatch.setenv("PYRITE_CONTEX", "64")
    monkeypatch.setenv("PYRITE_KERNELS", "generic")
    [notice] = notices.at_start(home, {})
    assert "Did you mean PYRITE_CONTEXT" in notice


@pytest.mark.parametrize(
    ("key", "entry"),
    [
        *(("allowed_origins", each) for each in ("*", "https://*.a.test", "http://localhost:*")),
        *(("allowed_origins", each) for each in ("a.test", "https://a.test/app", "file://")),
        *(("allowed_origins", each) for each in ("https://a.test:443", "https://é.test")),
        *(("allowed_hosts", each) for each in ("*", "*.a.test", ".a.test", "10.0.0.0/8")),
        *(("allowed_hosts", each) for each in ("http://a.test", "a.test:*", "a?.test")),
    ],
)
def test_an_entry_that_can_match_nothing_is_refused(home, monkeypatch, key, entry):
    home.settings.write_text(f'{key} = ["{entry}"]', "utf-8")
    with pytest.raises(PyriteError, match=f"{key}' in .*settings.toml.* Remove it, or write"):
        load_settings(home)
    home.settings.unlink()
    monkeypatch.setenv(f"PYRITE_{key.upper()}", entry)
    with pytest.raises(PyriteError, match="Remove it, or write"):
        load_settings(home)


def test_entries_that_can_match_are_kept():
    flags = {
        "allowed_hosts": ("Box.test:80", "my_box", "10.0.0.2", "fe80::1", "[::1]:8080"),
        "allowed_origins": ("https://A.test/", "http://[::1]:3000", "vscode-webview://a1", "null"),
    }
    assert check_flags(flags) == flags


def test_a_damaged_record_of_the_last_start_is_ignored(home):
    (home.root / "last.json").write_bytes(b'{"version": 1, "fla\xff')
    assert load_settings(home) == Settings()


def test_environment(home, monkeypatch):
    monkeypatch.setenv("PYRITE_ALLOWED_HOSTS", "a.test, b.test")
    monkeypatch.setenv("PYRITE_API_KEY", "12345\r")
    monkeypatch.setenv("PYRITE_PORT", "0")
    expected = Settings(allowed_hosts=("a.test", "b.test"), api_key="12345", port=0)
    assert load_settings(home) == expected
    monkeypatch.setenv("PYRITE_WORKERS", "many")
    with pytest.raises(PyriteError, match="PYRITE_WORKERS must be a number"):
        load_settings(home)


def test_a_file_saved_on_windows(home):
    home.settings.write_bytes(b'\xef\xbb\xbfversion = 1\r\nmodel = "./m"\r\nworkers = 2\r\n')
    assert load_settings(home) == Settings(model=str(home.root / "m"), workers=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'memroy = "5GB"', "'memroy' in .* Did you mean 'memory'"),
        (b"[service]\nworkers = 2", "'service' in .* is not a setting"),
        (b"memory = 5GB", "line 1"),
        ('memory =\xa0"5GB"'.encode(), "line 1.* ordinary spaces"),
        (b'memory = "lots"', "'memory' in .*'lots' is not a size"),
        (b"memory = -1", "must be a size"),
        (b"workers = 0", "from 1 to 16"),
        (b"workers = true", "from 1 to 16"),
        (b'api_key = ""', "remove the setting"),
        (b'api_key = "key "', "space at an end"),
        (b"model = 3", "must be text"),
        (b"version = 2", "Upgrade"),
        ("workers = 2".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_explained(home, text, message):
    home.settings.write_bytes(text)
    with pytest.raises(PyriteError, match=message):
        load_settings(home)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(KEYS), st.text() | st.integers() | st.floats() | st.lists(st.text()))
def test_a_value_is_refused_or_stable(key, value):
    with suppress(PyriteError):
        checked = check_flags({key: value})
        assert checked.get(key) in (check_flags(checked).get(key), ())
