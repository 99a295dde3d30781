"""Standing in for the onnxruntime package: for `import`, and for the libraries that look up its version first."""

import sys
import warnings
from pathlib import Path
from typing import Any

from opruntime.onnxruntime._environment import VERSION

_NAME = "onnxruntime"


def install() -> None:
    """From here on, `import onnxruntime` gives this module in this process. Call it before importing a library."""
    ours = sys.modules["opruntime.onnxruntime"]
    if sys.modules.get(_NAME) is ours:
        return
    if sys.modules.get(_NAME) is not None:
        warnings.warn("onnxruntime was imported before install(), and whatever imported it keeps it", stacklevel=2)
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if name.startswith(ours.__name__):
            sys.modules[name.removeprefix("opruntime.")] = module
    sys.meta_path.insert(0, _MetadataFinder())


class _MetadataFinder:
    """Answers `importlib.metadata.version("onnxruntime")`, whether or not that is installed."""

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(self, context: object = None) -> list[object]:
        if getattr(context, "name", None) != _NAME:
            return []
        from importlib import metadata

        class Distribution(metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Path:
                return Path(__file__).parents[1] / path

        return [Distribution()]
