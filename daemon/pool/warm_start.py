"""The saved list of hot experts, from which a new daemon warms its pool."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from pyrite.daemon.pool.server import PoolServer
from pyrite.shared.files import write_private

log = logging.getLogger(__name__)


class _Saved(msgspec.Struct):
    version: Literal[1]
    usage: list[Annotated[float, msgspec.Meta(ge=0, le=1)]]  # of each expert, in block order


class HotList:
    def __init__(self, path: Path, pool_server: PoolServer) -> None:
        self._path, self._pool_server = path, pool_server
        self._experts = sum(map(len, pool_server.blocks.experts.values()))
        self._uses_saved = 0

    def restore(self) -> list[int]:
        """Give the policy what it knew, and return the blocks worth loading, the hottest first."""
        usage = self._pool_server.policy.usage
        try:
            usage[: self._experts] = msgspec.json.decode(self._path.read_bytes(), type=_Saved).usage
        except (OSError, ValueError):
            return []  # only a hint, which the next save replaces
        return np.argsort(-usage, kind="stable").tolist()

    def save(self) -> None:
        uses = self._pool_server.cache.hits + self._pool_server.cache.misses
        if uses == self._uses_saved:
            return
        usage = self._pool_server.policy.usage[: self._experts].clip(0, 1).round(4).tolist()
        try:
            write_private(self._path, msgspec.json.encode(_Saved(1, usage)))
            self._uses_saved = uses
        except OSError as error:
            log.warning("the list of hot experts was not saved: %s", error)
