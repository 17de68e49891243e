"""Questions about a model whose answers need NumPy, and so are asked through `children.call`."""

from pyrite.daemon.backends import choose_backend
from pyrite.daemon.planner import Planner
from pyrite.shared.checkpoint.folder import Checkpoint
from pyrite.shared.checkpoint.hub import fetch_model
from pyrite.shared.checkpoint.index import Index
from pyrite.tools.bandwidth import measure_bandwidth


def bandwidth(model: str) -> float:
    files = Checkpoint(fetch_model(model)).files
    return measure_bandwidth([file.path for file in files]).bytes_s


def budgets(model: str, context: int | None) -> dict[str, int]:
    planner = Planner(Index(fetch_model(model)), *choose_backend("auto"))
    return {"minimum": planner.minimum(context), "all": planner.maximum(context)}
