"""A back end's own copy of the models' code, in which `mlx.core` means what the back end says.

The back ends need different things of the same modules, and may share a process with each other
or with a program that uses MLX itself. So nothing that an ordinary import gives is ever changed.
"""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

LAYERS = "pyrite.worker.model.layers"


class ModelCode:
    def __init__(
        self,
        name: str,
        core: Any,
        also_copy: Sequence[str] = (),
        adapt: Callable[[str, ModuleType], None] | None = None,
    ) -> None:
        """`adapt` may change each copy, given with its usual name, before another imports it."""
        self.core, self._name, self._adapt = core, name, adapt
        self._copied = tuple(f"{package}." for package in ("mlx_lm", LAYERS, *also_copy))
        # Every import statement in a copy calls the `__import__` of that module's builtins.
        self._builtins = vars(builtins) | {"__import__": self._import}
        # mlx-lm's `__init__` would import transformers and PyTorch: seconds, and up to 200 MB.
        self._modules = {"mlx.core": core} | {top: _empty_package(top) for top in ("mlx", "mlx_lm")}

    def load(self, name: str) -> Any:
        """The module that model code gets when it imports this name."""
        if name in self._modules:
            return self._modules[name]
        if not f"{name}.".startswith(self._copied):
            return importlib.import_module(name)
        package, _, child = name.rpartition(".")
        parent = self.load(package)
        if name not in self._modules:  # the package may just have imported it
            self._copy(name, parent.__path__)
        if package in self._modules:
            setattr(parent, child, self._modules[name])
        return self._modules[name]

    def _copy(self, name: str, folders: Sequence[str]) -> None:
        spec: Any = PathFinder.find_spec(name, folders)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        module = importlib.util.module_from_spec(spec)
        vars(module).update(__name__=f"{self._name}:{name}", __builtins__=self._builtins)
        # A dataclass looks for its module in `sys.modules`.
        self._modules[name] = sys.modules[module.__name__] = module
        try:
            exec(spec.loader.get_code(name), vars(module))
            if name.startswith("mlx_lm.models."):
                self.load(f"{LAYERS}.scans").shorten_scans(name, module)
            if self._adapt:
                self._adapt(name, module)
        except BaseException:
            del self._modules[name], sys.modules[module.__name__]
            raise

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if level:
            name = importlib.util.resolve_name("." * level + name, globals["__package__"])
        if not f"{name}.".startswith(("mlx.", *self._copied)):
            return builtins.__import__(name, fromlist=fromlist)
        module = self.load(name)
        if not fromlist:  # `import a.b` is given `a`, and looks for `b` in it
            for child in reversed(name.split(".")[1:]):
                module = SimpleNamespace(**{child: module})
        elif hasattr(module, "__path__"):
            for child in set(fromlist) - {"*", *vars(module)}:
                setattr(module, child, self.load(f"{name}.{child}"))
        return module


def _empty_package(name: str) -> ModuleType:
    spec = importlib.util.find_spec(name)
    assert spec
    return importlib.util.module_from_spec(spec)


def replaced(module: ModuleType, **attributes: Any) -> ModuleType:
    """A new module with the contents of this one, but for the attributes given."""
    twin = ModuleType(module.__name__)
    vars(twin).update(vars(module), **attributes)
    return twin
