"""Grouped products written with gathers and one batched matmul, for devices with no kernel.

Each group's rows are cut into tiles of the groups' average height. However the rows fall, that
makes fewer than two tiles a group, so no size depends on the ends.
"""

from fuseplan.dtypes import INT64, DType
from fuseplan.graph.calls import Tensor
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.arithmetic import clip, maximum, where
from fuseplan.graph.ops.contractions import matmul
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.indexing import rows_of
from fuseplan.graph.ops.scans import Segments, scan
from fuseplan.graph.ops.sources import positions
from fuseplan.graph.sizes import Size
from fuseplan.layout import ceil_div

FEW_ROWS = 4  # a group, on average; each row then reads its own matrix, and nothing is copied


def _owners(ends: Tensor, count: int) -> Tensor:
    """The group of each of so many places. Past the last end, it is the number of groups."""
    return reductions.sum(ends <= positions((count, 1)), 1)


class Tiles:
    def __init__(self, ends: Tensor, rows: int) -> None:
        (self.groups,), self.rows = ends.shape, rows
        self.count, self.height = 2 * self.groups, ceil_div(rows, self.groups)
        ends = clip(retype(ends, INT64), 0, Size(rows))
        self.ends, self.starts = (
            scan("max", ends, 0),
            maximum(scan("max", ends, 0, has_own=False), 0),
        )
        self.counts = (self.ends - self.starts + Size(self.height - 1)) // Size(self.height)
        self.tile_ends = scan("sum", self.counts, 0)
        self.owners = _owners(self.tile_ends, self.count)
        # From a row's own number to its place among the tiles' rows.
        self.shifts = (self.tile_ends - self.counts) * Size(self.height) - self.starts

    def of(self, x: Tensor) -> Tensor:
        """(tile, row, column), with zeros past each group's end."""
        owners = self.owners[:, None]
        rows = positions((self.count, self.height)) - rows_of(self.shifts, owners)
        return where((rows < rows_of(self.ends, owners))[..., None], rows_of(x, rows), 0)


def product(x: Tensor, w: Tensor, ends: Tensor, dtype: DType, is_transposed: bool) -> Tensor:
    """If `is_transposed`, w is (groups, N, K). It is gathered as it lies."""
    tiles = Tiles(ends, x.shape[0])
    owners = _owners(tiles.ends, tiles.rows)
    if tiles.rows <= FEW_ROWS * tiles.groups:
        rows = x[:, None] if is_transposed else x[..., None]
        products = retype(rows, dtype.compute) * retype(rows_of(w, owners), dtype.compute)
        y = reductions.sum(products, 1 + is_transposed, dtype=dtype)
    else:
        matrices = rows_of(w, tiles.owners)
        tiled = matmul(tiles.of(x), matrices.mT if is_transposed else matrices, dtype)
        places = positions((tiles.rows,)) + rows_of(tiles.shifts, owners)
        y = rows_of(tiled.reshape(tiles.count * tiles.height, tiled.shape[2]), places)
    return where(owners[:, None] < Size(tiles.groups), y, 0)


def weight_gradient(x: Tensor, dy: Tensor, ends: Tensor, dtype: DType) -> Tensor:
    tiles = Tiles(ends, x.shape[0])
    parts, owners = matmul(tiles.of(x).mT, tiles.of(dy), dtype.compute), tiles.owners[:, None, None]
    totals = rows_of(scan("sum", parts, 0, Segments(owners, owners)), tiles.tile_ends - 1)
    return retype(where(tiles.counts[:, None, None] > 0, totals, 0), dtype)
