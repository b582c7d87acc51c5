"""cuda.depthwise: convolution with one channel a group, and its filter's gradient."""

from fuseplan.dtypes import FLOAT32
from fuseplan.engines.cuda import evaluate
from fuseplan.engines.cuda.patch_forms import PatchForm
from fuseplan.engines.cuda.patches import Layout, PatchEngine, PatchTile
from fuseplan.engines.cuda.source import NOTES, Launch, mode_of
from fuseplan.layout import ceil_div, common_power_of_two, round_up

THREADS = 256  # at most, unless a gradient's filter has more rows
MOST_TAPS = 32  # along one axis


class Depthwise(PatchEngine):
    name, notes = "cuda.depthwise", NOTES

    def slices(self, form: PatchForm) -> list[int] | str:
        dtype = form.problem.a.dtype
        if form.channels > 1 or form.filters > 1:
            return "it takes one channel and one filter a group"
        if not dtype.is_half and dtype is not FLOAT32:
            return f"it takes float16, bfloat16 and float32, not {dtype}"
        if max(window.taps for window in form.windows) > MOST_TAPS:
            return f"it takes up to {MOST_TAPS} taps along an axis"
        if not form.is_gradient and form.problem.body.outputs[0].strides[0] != 1:
            return "it writes channels last"
        counts = (ceil_div(form.groups, run // dtype.size) for run in (64, 128, 256))
        # Slices meet where sectors do.
        sizes = (round_up(ceil_div(form.groups, n), 16 if n > 1 else 8) for n in counts)
        return list(dict.fromkeys(map(int, sizes)))

    def layout(self, form: PatchForm, tile: PatchTile) -> Layout:
        rows, window = form.windows[0].taps, form.windows[1]
        width = common_power_of_two(4 if window.taps <= 3 else 2, form.groups)
        longest = 16 if form.is_gradient or width < 4 else 8
        run = max(length for length in range(1, longest + 1) if tile.across % length == 0)
        lanes, runs = tile.columns // width, tile.down * tile.across // run
        crew = lanes * rows if form.is_gradient else lanes  # the threads that take one run
        turns = ceil_div(runs, max(1, THREADS // crew))
        shares = ceil_div(runs, turns)

        reads = min(run * window.taps, (run - 1) * window.stride + window.taps)
        reads += run if form.is_gradient else window.taps
        passes = ceil_div(crew * shares, 32) * turns * (1 if form.is_gradient else rows)
        math = passes * (run * window.taps * width + reads * (1 + width)) / 4
        shared = passes * reads * width * form.problem.a.dtype.size / 4
        if form.is_gradient:
            registers, own = 48 + 3 * window.taps * width, shares * (tile.columns + 1)
        else:
            registers, own = 32 + (3 * run // 2 + window.taps) * width, tile.columns + 4
        constants = {"WIDTH": width, "RUN": run}
        own_bytes = 4 * form.taps * own
        return Layout(tile.columns, crew * shares, registers, own_bytes, constants, math, shared)

    def parts(self, launch: Launch, form: PatchForm, tile: PatchTile) -> tuple[str, ...]:
        if form.is_gradient:
            return ("depthwise_gradient.cuh",)
        problem, width = form.with_groups_as_columns(), self.layout(form, tile).constants["WIDTH"]
        body = problem.body
        launch.body(body, problem.shape, [mode_of(access, -1, width) for access in body.accesses])
        return evaluate.pointwise(body.program), "rectangle.cuh", "depthwise.cuh"
