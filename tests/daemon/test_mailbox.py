import select
import signal
import threading

from pyrite.daemon.mailbox import Mailbox


def test_a_signal_that_lands_on_another_thread_wakes_the_loop():
    mailbox, heard = Mailbox(), []
    mailbox.post_on_signal(signal.SIGUSR1, lambda: heard.append("stop"))
    sender = threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1])
    try:
        sender.start()
        assert select.select([mailbox], [], [], 10)[0]
        sender.join()
        mailbox.deliver()
    finally:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert heard == ["stop"]
