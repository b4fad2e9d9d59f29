"""pyarrow under its usual names, imported when one of them is first used.

It is an optional package and slow to import, and yet `hg.sources` imports every format. So modules
take `pa` from here, in place of `import pyarrow as pa`.
"""

from typing import Any

from hostglobal.base.extras import require, require_for
from hostglobal.io.storage.files import File


class _LazyModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools such as doctest probe every global for `__wrapped__`
            raise AttributeError(name)
        value = getattr(require(self._module, extra="parquet"), name)
        setattr(self, name, value)  # so that later uses cost what a module's attribute does
        return value


pa: Any = _LazyModule("pyarrow")
pc: Any = _LazyModule("pyarrow.compute")
pa_csv: Any = _LazyModule("pyarrow.csv")


def require_pyarrow(file: File) -> None:
    """Raises an error that names the file and the extra to install, if pyarrow is missing."""
    require_for(file.name, "pyarrow", extra="parquet")


def bytes_in(batch: Any) -> int:
    """The bytes of a record batch, whatever its types."""
    try:
        return int(batch.nbytes)
    except pa.ArrowTypeError:
        # An older pyarrow cannot measure views, which are how polars stores text. Their buffers
        # come to the same, but for a few bytes.
        if batch.num_columns == 1:
            return int(batch.get_total_buffer_size())
        return sum(bytes_in(batch.select([place])) for place in range(batch.num_columns))
