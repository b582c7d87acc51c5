"""cuda.grouped: convolution with few channels a group, and its filter's gradient, on mma.sync."""

import math

from fuseplan.engines.cuda import epilogue, evaluate
from fuseplan.engines.cuda.patch_forms import PatchForm
from fuseplan.engines.cuda.patches import Layout, PatchEngine, PatchTile
from fuseplan.engines.cuda.source import NOTES, Launch
from fuseplan.layout import ceil_div, round_up

MOST_CHANNELS, MOST_COLUMNS = 64, 64  # of a bundle
MOST_UNITS = 200  # they are unrolled
MMA_CYCLES, LDMATRIX_CYCLES = 1.5, 4


class Grouped(PatchEngine):
    """See bundles.cuh."""

    name, notes = "cuda.grouped", NOTES | epilogue.TENSOR_CORE

    def slices(self, form: PatchForm) -> list[int] | str:
        channels, filters = form.channels, form.filters
        if not form.problem.a.dtype.is_half:
            return f"it takes float16 and bfloat16, not {form.problem.a.dtype}"
        if channels > MOST_CHANNELS or form.taps * ceil_div(channels, 8) > MOST_UNITS:
            return f"it takes up to {MOST_CHANNELS} channels a group, and {8 * MOST_UNITS} weights"
        if form.groups == 1:
            counts = (ceil_div(filters, most) for most in (MOST_COLUMNS, MOST_COLUMNS // 2))
            return list(dict.fromkeys(int(round_up(ceil_div(filters, n), 16)) for n in counts))
        if (channels % 8 or filters % 8) and not (channels == filters and channels in (2, 4)):
            return "it takes groups of 2 or 4 channels and filters, or multiples of 8"
        step, most = (8, 112) if form.is_gradient else (16, 96 // _parts(form) + 16)
        whole = [n for n in range(step, most + 1, step) if n % filters == 0 or filters % n == 0]
        whole = [n for n in whole if n < form.columns + max(step, 2 * filters)]
        whole = [n for n in whole if min(n, filters) <= MOST_COLUMNS]
        nearest = (min(whole, key=lambda n: abs(n - wanted)) for wanted in (64, 32) if whole)
        return list(dict.fromkeys(nearest)) or "its groups have too many filters"

    def layout(self, form: PatchForm, tile: PatchTile) -> Layout:
        bundles = max(1, tile.columns // max(8, int(form.filters))) if form.groups > 1 else 1
        channels, columns = round_up(int(form.channels), 8), tile.columns // bundles  # of a bundle
        pairs, m_tiles = ceil_div(form.taps * channels, 16), ceil_div(tile.down * tile.across, 16)
        conflicts = math.gcd(form.windows[1].stride, 8)
        if form.is_gradient:
            sharers = max(8 // bundles, ceil_div(pairs, min(12, 192 // columns)))
            each = ceil_div(pairs, sharers)
            warps = bundles * ceil_div(pairs, each)
            mmas = warps * m_tiles * each * columns // 8
            loads = warps * m_tiles * (each * conflicts + ceil_div(columns, 16))
            registers, own_bytes = 40 + each * (columns // 2 + 1) + columns // 4, 16
        else:
            each = 2 if m_tiles > 4 and _parts(form) == 1 and tile.columns <= 64 else 1
            warps = ceil_div(m_tiles, each)
            mmas = warps * each * pairs * tile.columns // 8
            loads = warps * pairs * (each * bundles * conflicts + tile.columns // 16)
            registers = 64 + each * min(2, _parts(form)) * tile.columns * 3 // 4
            own_bytes = 32 * pairs * tile.columns + warps * epilogue.staging_bytes(tile.columns)
        constants = {"BUNDLES": bundles, "WARP_TILES": each}
        cycles = mmas * MMA_CYCLES, loads * LDMATRIX_CYCLES
        return Layout(bundles * channels, 32 * warps, registers, own_bytes, constants, *cycles)

    def parts(self, launch: Launch, form: PatchForm, tile: PatchTile) -> tuple[str, ...]:
        if form.is_gradient:
            return "mma_sync.cuh", "bundles.cuh", "grouped_gradient.cuh"
        problem, weights = form.with_groups_as_columns(), form.problem.b
        runs = {4: form.channels, 1: form.filters}
        run = next((a for a in runs if runs[a] % 8 == 0 and weights.run_alignment(a) == 16), None)
        launch.constants["PARTS"] = _parts(form)
        launch.constants |= {"FILTER_K_MAJOR": run != 1, "FILTER_VECTORS": run is not None}
        row_run = tile.across if form.windows[1].count % 8 == 0 else 1
        epilogue.add_epilogue(launch, problem, problem.body, range(3), run=row_run)
        epilogue.add_fragments(launch, problem, tile.columns)
        program = evaluate.epilogue(problem.body.program)
        return program, "fragment.cuh", "mma_sync.cuh", "bundles.cuh", "grouped.cuh"


def _parts(form: PatchForm) -> int:
    """The groups of a bundle."""
    return max(1, 8 // int(form.channels)) if form.groups > 1 else 1
