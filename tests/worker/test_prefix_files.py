from types import SimpleNamespace
from unittest.mock import Mock

from pyrite.worker.kv import prefix_files


def test_saving_one_more_turn_does_not_grow_with_the_square_of_the_chat(tmp_path, monkeypatch):
    files = prefix_files.PrefixFiles(tmp_path, "model", 10**9, SimpleNamespace(dump=None))
    cache = SimpleNamespace(tokens=[7] * 40 * prefix_files.SPAN, growing=[], recurrent=False)
    assert len(list(files.save(cache))) == 40
    monkeypatch.setattr(prefix_files, "_key", hashed := Mock(wraps=prefix_files._key))
    monkeypatch.setattr(files, "_trim", scanned := Mock(wraps=files._trim))
    cache.tokens += [8] * 10
    assert len(list(files.save(cache))) == 1
    assert hashed.call_count < 3 * 40 and scanned.call_count == 1
