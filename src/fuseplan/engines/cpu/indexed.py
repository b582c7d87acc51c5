"""Loads and stores at a vector of indices. Those that form a run, as in a row of a table, move
as one vector, and an index that all lanes share loads one element."""

from fuseplan.dtypes import DType
from fuseplan.engines.cpu.expressions import Vectors, stored_type
from fuseplan.engines.cpu.ir import Value, vector


def _is_run(indices: Value) -> Value:
    f = indices.function
    return f.all(indices.equals(f.sequence(range(indices.lanes)) + f.extract(indices, 0)))


def gather(vectors: Vectors, table: Value, indices: Value, dtype: DType) -> Value:
    """Each lane of `table` holds its address, and every index is in range."""
    f, element = vectors.function, stored_type(dtype)
    type = vector(element, indices.lanes)
    start = f.emit("ptr", f"inttoptr {f.extract(table, 0)} to ptr")
    first = f.at(start, f.extract(indices, 0), element)
    if f.is_uniform(indices):
        return vectors.widen(f.spread(f.load(element, first), indices.lanes), dtype)
    every = f.constant("true", vector("i1", indices.lanes))
    stored = f.either(
        _is_run(indices),
        lambda: f.load(type, first),
        lambda: f.masked_load(type, f.at(start, indices, element), every),
    )
    return vectors.widen(stored, dtype)


def scatter(start: Value, indices: Value, stored: Value, mask: Value, keeps_max: bool) -> None:
    f = start.function

    def place(lane: int | Value) -> Value:
        return f.at(start, f.extract(indices, lane), stored.element)

    def each_lane() -> None:
        with (
            f.when(~f.all(~mask)),
            f.loop(0, indices.lanes) as lane,
            f.when(f.extract(mask, lane)),
        ):
            value = f.extract(stored, lane)
            if keeps_max:
                f.emit(value.type, f"atomicrmw max {place(lane)}, {value} monotonic")
            else:
                f.store(value, place(lane))

    if keeps_max:
        each_lane()
    else:
        f.either(f.all(mask) & _is_run(indices), lambda: f.store(stored, place(0)), each_lane)
