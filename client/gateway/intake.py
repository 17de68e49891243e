"""Receives the body of a request and decodes it, with the memory for each step booked first."""

import asyncio
import bisect
import codecs
import mmap
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from pyrite.client.gateway.decoding import Json, parse_object
from pyrite.client.gateway.memory.accounts import FIRST_BYTES, Account
from pyrite.client.gateway.memory.estimates import scan_json
from pyrite.shared.sizes import MiB, round_up

MAX_BYTES = 16 * MiB
MAX_SECONDS = 60
LANES = (512 << 10, 4 * MiB)  # the sizes that part the ledger's lanes
STEP = 128 << 10

T = TypeVar("T")


async def read(request: Request, translate: Callable[[Json], T]) -> T:
    """What `translate` makes of the body. The account is left with enough to send that on."""
    account: Account = request.state.account
    data = await _receive(request, account)

    async def run(step: Callable[..., Any], *arguments: Any) -> Any:
        """In a thread if it may take long, so that the streams of others go on meanwhile."""
        return await asyncio.to_thread(step, *arguments) if account.lane else step(*arguments)

    def decode() -> T:
        with data:  # releasing the only view unmaps the body
            fields = parse_object(data)
        return translate(fields)

    await account.hold(await run(scan_json, data, account.ledger.most))
    return await run(decode)


async def _receive(request: Request, account: Account) -> memoryview:
    # A web page can post any other type without asking first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")
    too_large = HTTPException(413, f"The request is over {MAX_BYTES >> 20} MiB. Send less.")
    if (declared := int(request.headers.get("content-length", 0))) > MAX_BYTES:
        raise too_large
    # A mapping takes memory only where it is written, is never copied to grow, and goes straight
    # back to the system.
    data, size = memoryview(mmap.mmap(-1, MAX_BYTES)), 0
    chunks = request.stream()
    await account.hold(FIRST_BYTES)
    account.receiving = True
    try:
        async with asyncio.timeout(MAX_SECONDS) as limit:
            while True:
                with account.awaiting_client(partial(_expire, limit)):
                    chunk = await anext(chunks)
                if not chunk:
                    break
                account.moved(len(chunk))
                if (end := size + len(chunk)) > MAX_BYTES:
                    raise too_large
                if end > account.nbytes:
                    await _grow(account, end, declared)
                data[size:end], size = chunk, end
    except TimeoutError:
        raise HTTPException(408, "The request arrived too slowly. Send it again.") from None
    account.receiving = False
    return data[3 * (data[:3] == codecs.BOM_UTF8) : size]


async def _grow(account: Account, size: int, declared: int) -> None:
    """A small body is booked whole, so that it waits only once. A large one is booked as it
    comes, so that a client gains nothing by announcing bytes that it never sends."""
    if size > declared:  # it comes in chunks, and might be of any size
        declared = STEP if size <= STEP else MAX_BYTES
    account.lane = 1 + bisect.bisect_left(LANES, declared)
    await account.hold(declared if account.lane == 1 else round_up(size, STEP))


def _expire(limit: asyncio.Timeout) -> None:
    if not limit.expired():
        limit.reschedule(0)
