"""What every Python process under ``tvfs run`` runs first: it waits for two imports.

The interpreter may be older than ours, and may not have tensorvfs. So this uses no new syntax, and
loads nothing that Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

OPTIONS_VARIABLE = "_TVFS_RUN_OPTIONS"


def _apply_options() -> None:
    if os.environ.get(OPTIONS_VARIABLE):
        import json

        from tensorvfs.cli.global_options import apply_inherited_options

        apply_inherited_options(json.loads(os.environ[OPTIONS_VARIABLE]))


def _install() -> None:
    """A program that cannot be served goes on: it may need none of our schemes."""
    from importlib.util import find_spec

    if not find_spec("tensorvfs"):
        return _warn(f"tensorvfs is not installed for {sys.executable}")
    from tensorvfs.errors import UnimplementedError
    from tensorvfs.runtime.tensorflow import install, tolerate_taken_schemes

    try:
        install()
    except UnimplementedError as error:
        return _warn(error)
    tolerate_taken_schemes(sys.modules["tensorflow"])


def _warn(reason: object) -> None:
    print(f"tvfs: warning: TensorFlow runs without our schemes: {reason}", file=sys.stderr)


class _Finder:
    """Lets the other finders find a module, and has an action follow its import."""

    def __init__(self, actions: "dict[str, Callable[[], None]]") -> None:
        self._actions = actions

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if spec.has_location:  # Not a mere folder of that name.
                    loader: Any = _Loader(spec.loader, self._actions[name])
                    spec.loader = loader
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any", action: "Callable[[], None]") -> None:
        self._loader = loader
        self._action = action

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()


def _run_the_hidden_sitecustomize() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)  # The import that runs us expects to find one.


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder({"tensorvfs": _apply_options, "tensorflow": _install}))
    _run_the_hidden_sitecustomize()
