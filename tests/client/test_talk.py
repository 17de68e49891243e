from types import SimpleNamespace

from pyrite.client.terminal import talk
from pyrite.shared.events import Delta, Done, Progress
from pyrite.shared.terminal.spinner import Spinner


def test_the_pulse_between_slow_tokens_does_not_hide_their_count(monkeypatch):
    spinner, shown = Spinner(""), []
    pulse = Progress(9, 9, waiting=True)

    def events(chat, chat_id, save):
        for event in (Progress(0, 9, waiting=True), Progress(3, 9), Delta(reasoning="Hm"), pulse):
            yield event
            shown.append(spinner.text.split()[0])
        yield Done("stop", 9, 0, 1, 1.0, 1.0)

    monkeypatch.setattr(talk, "Spinner", lambda text: spinner)
    chat = SimpleNamespace(turns=[], id="")
    talk.Talk(SimpleNamespace(events=events), chat, {}, False).ask("?", print)
    assert shown == ["Waiting", "Reading", "Thinking:", "Thinking:"]
