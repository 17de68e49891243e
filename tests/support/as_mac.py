"""A Mac's choices on Linux, for `pytest --as-mac`.

Every process that a test starts imports this, so it must import nothing that is slow or large.
"""

import os
import resource
import sys
from importlib.machinery import PathFinder

SUPPORT = os.path.dirname(__file__)
SITE = os.path.join(SUPPORT, "mac_site")
OPEN_FILES = 256  # the soft limit, which a process may raise


def pretending():
    return SITE in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def limit_open_files():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, hard))


def begin():
    """Make the choices in this process, and in all that descend from it."""
    path = [SITE, os.path.dirname(SUPPORT), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    patch_on_import()


def patch_on_import():
    for name in PATCHES.keys() & sys.modules.keys():
        PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, _Patcher)


class _Disguised:
    """A module with some other attributes. Libraries must go on seeing the real one."""

    def __init__(self, module, **attributes):
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _on_darwin(module):
    module.sys = _Disguised(module.sys, platform="darwin")


def _on_apple_silicon(module):
    _on_darwin(module)
    module.platform = _Disguised(module.platform, machine=lambda: "arm64")


def _with_zero_copy(module):
    from support import zero_copy

    module.adopt = zero_copy.adopt


PATCHES = {
    "pyrite.daemon.backends": _on_apple_silicon,
    "pyrite.daemon.pool.segments": _on_darwin,
    "pyrite.worker.backends.mlx.device": _with_zero_copy,
}


class _Patcher:
    """Waits for each module's import, since the daemon and the client must never load MLX."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec
