"""Rule-out and rule-in cutoffs for a biomarker, with a gray zone between.

Importing the package registers the `.twocutoff` namespace on Polars' DataFrame, LazyFrame and Expr.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from twocutoff_polars import _namespace  # noqa: F401
from twocutoff_polars._version import __version__ as __version__

if TYPE_CHECKING:
    from twocutoff_polars._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "datasets":
            return import_module("twocutoff_polars.datasets")
        if name == "__all__" or not name.startswith("_"):
            api = import_module("twocutoff_polars._api")
            if hasattr(api, name):
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module 'twocutoff_polars' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
