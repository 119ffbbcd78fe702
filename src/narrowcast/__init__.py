"""Move ML models and tensors to lower precision, and show that the result is still right."""

from importlib import import_module
from typing import TYPE_CHECKING

from narrowcast import errors
from narrowcast.errors import *  # noqa: F403

# Each name is imported on first use, so that nobody waits for a library that they do not need.
_NAMES = {
    "api.comparison": ["compare"],
    "api.conversion": ["convert"],
    "api.inspection": ["inspect"],
    "api.pictures": ["image"],
    "formats.checkpoints.arrays": ["load", "save"],
    "inspection": ["Inspection"],
    "numeric.arrays": ["cast"],
    "numeric.bits": ["from_bits", "from_bytes", "to_bits", "to_bytes"],
    "results": ["Comparison", "Report"],
}

if TYPE_CHECKING:
    from narrowcast.api.comparison import compare as compare
    from narrowcast.api.conversion import convert as convert
    from narrowcast.api.inspection import inspect as inspect
    from narrowcast.api.pictures import image as image
    from narrowcast.formats.checkpoints.arrays import load as load
    from narrowcast.formats.checkpoints.arrays import save as save
    from narrowcast.inspection import Inspection as Inspection
    from narrowcast.numeric.arrays import cast as cast
    from narrowcast.numeric.bits import from_bits as from_bits
    from narrowcast.numeric.bits import from_bytes as from_bytes
    from narrowcast.numeric.bits import to_bits as to_bits
    from narrowcast.numeric.bits import to_bytes as to_bytes
    from narrowcast.results import Comparison as Comparison
    from narrowcast.results import Report as Report
else:
    _HOMES = {name: home for home, names in _NAMES.items() for name in names}
    __all__ = [*_HOMES, *(name for name in dir(errors) if name.endswith("Error"))]

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"narrowcast.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
