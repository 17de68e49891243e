"""Typed, versioned msgpack over ZeroMQ."""

from typing import Any, cast

import msgpack
import msgspec
import zmq

from pyrite.shared.errors import PyriteError

VERSION = 2
MAX_MESSAGE_BYTES = 64 << 20
_POLLIN = int(zmq.POLLIN)


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    """The base of everything that is sent. Its class name is its tag."""


def encode(message: Message) -> bytes:
    try:
        body = msgspec.to_builtins(message, builtin_types=(bytes,))
        # `default` gets integers beyond 64 bits: JavaScript rounds a schema's u64 bound up to one.
        return msgpack.packb((VERSION, body), default=float)
    except (ValueError, OverflowError, TypeError, RecursionError) as error:
        raise PyriteError(f"The request holds a value that cannot be sent: {error}.") from error


def decode(frame: bytes, expected: Any) -> Any:
    """Read one message of the type, or union of types, `expected`."""
    try:
        version, body = msgpack.unpackb(frame)
        if version != VERSION:
            raise PyriteError(
                f"The other side speaks protocol {version!r:.20} and this one speaks {VERSION}. "
                "Restart the service with the Pyrite that you run the client from."
            )
        return msgspec.convert(body, expected)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise PyriteError(f"The message is malformed: {error!s:.200}.") from error


def has_input(socket: zmq.Socket[bytes]) -> bool:
    """Several times quicker than a poll, which counts between layers."""
    return bool(cast(int, socket.get(zmq.EVENTS)) & _POLLIN)


def open_socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
    return socket
