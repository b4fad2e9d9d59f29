"""Refuses sources that are used together, and have the values of a dimension in other orders.

Sources may well be on different grids. But the same latitudes from north to south in one, and from
south to north in another, would put half of the fields upside down.
"""

from collections.abc import Sequence

import numpy as np

from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import Dataset
from hostglobal.data.series import OnGrid
from hostglobal.data.views import lineage


def refuse_reordered_grids(parts: Sequence[Dataset], whole: str) -> None:
    """Raises if two of the parts have such a dimension. `whole` is a word such as "concat"."""
    roots = [root for part in parts for root in lineage.deepest_of(part)]
    on_grids = {id(root): root for root in roots if isinstance(root, OnGrid)}
    if len(on_grids) < 2:
        return

    # For a dimension and its sorted values: the first source that has them, and their order there.
    firsts: dict[tuple[str, str], tuple[OnGrid, str]] = {}
    for source in on_grids.values():
        for dim, values in source.grid.items():
            comparable = _comparable(values)
            order = _digest(comparable)
            first, first_order = firsts.setdefault(
                (dim, _digest(np.sort(comparable))), (source, order)
            )
            if order != first_order:
                raise ConfigError(
                    f"in this {whole}, {first.grid_name} and {source.grid_name} have the same "
                    f"values of {dim!r} in other orders: {first.grid[dim][:3]} comes first in one, "
                    f"and {values[:3]} in the other. Write them alike; or open one with xarray, "
                    "put it in the other's order with .sel or .sortby, and give that Dataset."
                )


def _comparable(values: np.ndarray) -> np.ndarray:
    """The values in a form that does not depend on the dtype that a writer chose."""
    if values.dtype.kind in "fiu":
        return values.astype(np.float32)
    if values.dtype.kind in "mM":
        return values.astype(f"{values.dtype.kind}8[us]")
    return values.astype(str)


def _digest(values: np.ndarray) -> str:
    return digest_of(values.tolist()) if values.dtype.kind == "U" else digest_of_arrays([values])
