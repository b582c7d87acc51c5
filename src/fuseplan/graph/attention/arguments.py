"""Checks attention's arguments, and brings each to one form."""

import dataclasses
import functools

from fuseplan.dtypes import INT64, promote
from fuseplan.graph import checks
from fuseplan.graph.attention.decomposition import stretch
from fuseplan.graph.attention.mods import ScoreMod
from fuseplan.graph.attention.nodes import Attending, Band
from fuseplan.graph.calls import Tensor, tensor_of
from fuseplan.graph.node import Attrs, fail
from fuseplan.graph.ops.arithmetic import where
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.indexing import checked
from fuseplan.graph.ops.sources import positions
from fuseplan.graph.ops.views import broadcast_to
from fuseplan.graph.sizes import Size

EXCLUSIVE = (("q_lengths", "q_offsets"), ("kv_lengths", "kv_offsets"), ("page_table", "kv_offsets"))
RANKS = {"q_lengths": 1, "q_offsets": 1, "kv_lengths": 1, "kv_offsets": 1, "page_table": 2}
LONGEST = 2**29  # of either length, so that a kernel can add a few in 32 bits


def arrays_of(given: Attrs) -> dict[str, Tensor]:
    for first, second in EXCLUSIVE:
        if given[first] is not None and given[second] is not None:
            raise fail(f"{first} and {second} exclude each other. Pass one of them.")
    if given["page_table"] is not None and given["kv_lengths"] is None:
        raise fail("page_table needs kv_lengths, which says how much of the pages is filled.")
    arrays = _qkv(given)
    tables = {name: _table(name, given[name]) for name in RANKS if given[name] is not None}
    _check_sequences(arrays, tables)
    for name, table in tables.items():
        arrays[name] = table.reshape(table.shape[0], 1, *(table.shape[1:] or [1]), 1)
    if given["sinks"] is not None:
        sinks, heads = tensor_of(given["sinks"]), arrays["q"].shape[1]
        if sinks.shape != (heads,):
            raise fail(
                f"sinks must have the shape {(heads,)}, one for each head; got {sinks.shape}."
            )
        arrays["sinks"] = retype(sinks, arrays["q"].dtype.compute).reshape(1, heads, 1, 1)
    return arrays


def _qkv(given: Attrs) -> dict[str, Tensor]:
    q, k, v = (tensor_of(given[name]) for name in "qkv")
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise fail(f"{shapes}; each must be (batch, heads, length, size). Add axes with None.")
    if k.shape[:3] != v.shape[:3]:
        raise fail(f"{shapes}; k and v must agree except in their last axis.")
    if q.shape[3] != k.shape[3]:
        raise fail(f"{shapes}; q and k must have the same size, in their last axis.")
    heads, key_heads = q.shape[1], k.shape[1]
    if heads % key_heads if key_heads else heads:
        raise fail(
            f"{shapes}; the {key_heads} heads of k and v must divide the {heads} of q."
            " If the length comes before the heads, transpose them."
        )
    if not all(x.dtype.is_float for x in (q, k, v)):
        raise fail(f"q, k and v must be floats, got {q.dtype}, {k.dtype} and {v.dtype}. Cast them.")
    if any(x.dtype.is_fp8 for x in (q, k, v)):
        raise fail(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Dequantize what is FP8.")
    dtype = functools.reduce(promote, (x.dtype for x in (q, k, v)))
    return {"q": retype(q, dtype), "k": retype(k, dtype), "v": retype(v, dtype)}


def _table(name: str, given: object) -> Tensor:
    table, rank = tensor_of(given), RANKS[name]
    if table.ndim != rank or not table.dtype.is_integer:
        axes = "(sequences,)" if rank == 1 else "(sequences, pages of each)"
        raise fail(f"{name} must be integers of shape {axes}, got {table!r}.")
    if name.endswith("offsets") and table.shape[0] == 0:
        raise fail(f"{name} is empty. It has one entry more than there are sequences.")
    return table


def _check_sequences(arrays: dict[str, Tensor], tables: dict[str, Tensor]) -> None:
    counts = {name: x.shape[0] - name.endswith("offsets") for name, x in tables.items()}
    for name, offsets in (("q", "q_offsets"), ("k", "kv_offsets")):
        batch = arrays[name].shape[0]
        if offsets in tables and batch != 1:
            raise fail(
                f"with {offsets}, the sequences lie along the length axis of a batch of 1; but"
                f" {name} is {arrays[name].shape}. For a padded batch, pass lengths."
            )
        if offsets not in tables and (name == "q" or "page_table" not in tables):
            counts[name] = batch
    first, *others = counts.values()
    if any(count != first for count in others):
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise fail(f"the operands must agree in their number of sequences, but {listed}.")


def band_of(causal: object, window: object) -> Band:
    if isinstance(causal, str) and causal not in ("top_left", "bottom_right"):
        raise fail(f"causal must be True, False, 'top_left' or 'bottom_right', got {causal!r}.")
    window = (None, None) if window is None else window
    if not isinstance(window, list | tuple) or len(window) != 2:
        raise fail(f"window must be (left, right), with None for an open side; got {window!r}.")
    left, right = (
        x if x is None else checks.integer(x, "a side of window", least=0) for x in window
    )
    is_causal = isinstance(causal, str) or checks.flag(causal, "causal")
    return Band(left, 0 if is_causal else right, isinstance(causal, str) and causal != "top_left")


def over_scores(attending: Attending, name: str, given: object) -> Tensor:
    """A mask or a bias. Packed sequences share their batch of 1."""
    x, shape = tensor_of(given), (attending.arrays["q"].shape[0], *attending.space[1:])
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > 4 or any(own != 1 and own != size for own, size in pairs):
        raise fail(
            f"{name} has the shape {x.shape}, which does not broadcast to the scores' {shape}:"
            " (batch, heads, queries, keys)."
        )
    return x


def completed(plain: Attending, formulas: dict[str, Tensor], old: Tensor, new: Tensor) -> Attending:
    """With its formulas, its checks, and the mod that makes new scores of the old."""
    mod = None
    if new.node is not old.node:
        mod = ScoreMod.between(old.node, [broadcast_to(retype(new, old.dtype), plain.space).node])
    captured = tuple(map(Tensor, mod.captured)) if mod else ()
    return dataclasses.replace(
        plain, formulas=formulas, mod=mod, captured=captured, checks=_range_checks(plain)
    )


def _range_checks(attending: Attending) -> tuple[Tensor, ...]:
    arrays, (*_, queries, keys), found = attending.arrays, attending.space, []
    if max(queries, keys) > LONGEST:
        raise fail(f"it has {queries:,} queries and {keys:,} keys; the limit is {LONGEST:,}.")
    for side, length in (("q", queries), ("kv", keys)):
        for name in (f"{side}_lengths", f"{side}_offsets"):
            found += [checked(arrays[name], length + 1, f"in {name}")] if name in arrays else []
        if (offsets := arrays.get(f"{side}_offsets")) is not None:
            wide = retype(offsets, INT64)
            found.append(
                checked(wide[1:] - wide[:-1], length + 1, f"in the steps of {side}_offsets")
            )
    if (table := arrays.get("page_table")) is not None:
        pages, _, size, _ = arrays["k"].shape
        is_used = positions((1, 1, table.shape[2], 1)) * Size(size) < stretch(attending, "kv").end
        found.append(checked(where(is_used, table, 0), pages, "in page_table"))
    return tuple(found)
