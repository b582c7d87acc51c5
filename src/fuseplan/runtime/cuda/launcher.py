"""Launches steps on a GPU. Nothing here waits for the device."""

import functools
from collections.abc import Mapping, Sequence

from cuda.bindings import driver as cu

from fuseplan.runtime import table
from fuseplan.runtime.cuda import driver, graphs
from fuseplan.runtime.cuda.driver import check
from fuseplan.runtime.steps import MAP_BYTES, Address, Launch, Step, TensorMap
from fuseplan.runtime.table import STREAM, Record, Slots, Word

MAP_TYPES = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
}
MAP_OPTIONS = (
    cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
    cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
    cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which is zeros
)
# With it, a kernel may start while the one before it ends. It waits before touching memory.
DEPENDENT_LAUNCH = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
ATTRIBUTE_WORDS = 9  # of a CUlaunchAttribute: its id, and its value


def load(
    steps: Sequence[Step], binaries: Mapping[str, bytes], slots: Slots, ordinal: int
) -> tuple[Launch, bytes]:
    steps = [steps[0]._replace(is_independent=False), *steps[1:]]  # anything may come before
    encoded = table.of([_record(step, binaries[step.source], slots, ordinal) for step in steps])
    run = table.runner(encoded)
    context = int(driver.context(ordinal))
    has_rivals = driver.device_count() > 1  # another GPU may be the current one

    def launch(words: bytes, stream: int) -> None:
        is_foreign = has_rivals and int(cu.cuCtxGetCurrent()[1] or 0) != context
        report = is_foreign or run(words, stream)
        if not report:
            return
        if not report >> 32:  # nothing has run yet. A new thread has no context.
            with driver.using(ordinal):
                report = run(words, stream)
        if report:
            raise driver.failure(cu.CUresult(report % (1 << 32)))

    is_long = len(steps) >= graphs.FEWEST_STEPS
    return graphs.Replayer(launch, ordinal) if is_long else launch, encoded


def _record(step: Step, code: bytes, slots: Slots, ordinal: int) -> Record:
    record, maps = Record(slots), []
    record.skip_if_same(step.skipped_if_same)
    parameters = record.end
    for argument in step.arguments:
        if isinstance(argument, TensorMap):
            maps.append((record.add([0] * (MAP_BYTES // 8)), argument))
        else:
            record.add([argument])
    # A structure with a tensor map is padded to 64 bytes. What follows it here covers that.
    for place, recipe in maps:
        _encode(record, place, recipe)

    attribute = record.add([int(DEPENDENT_LAUNCH), 1, *[0] * (ATTRIBUTE_WORDS - 2)])
    geometry = [step.blocks, 1, 1, step.threads, 1, 1, step.shared_memory]
    config = record.add(geometry, width=4)  # a CUlaunchConfig
    record.add([STREAM, attribute, int(driver.describe(ordinal).capability >= 90)])
    launch = driver.entry_point("cuLaunchKernelEx")
    independent_blocks = record.add([step.blocks - 1 if step.is_independent else 0], width=4)
    pointers = record.add([parameters, independent_blocks])
    record.call(launch, config, _function(ordinal, code, step.entry), pointers, 0)
    return record


def _encode(record: Record, place: Address, recipe: TensorMap) -> None:
    rank = len(recipe.sizes)
    steps = [1] * rank
    tile: list[Word]
    if recipe.corners:
        lower, upper, steps[1:-1] = map(list, zip(*recipe.corners, strict=True))
        name = "cuTensorMapEncodeIm2col"
        tile = [record.add(lower, width=4), record.add(upper, width=4), *recipe.box]
    else:
        name, tile = "cuTensorMapEncodeTiled", [record.add(recipe.box, width=4)]
    head = (place, int(MAP_TYPES[recipe.width]), rank, recipe.address)
    axes = (record.add(recipe.sizes), record.add(recipe.strides))
    tail: list[Word] = [record.add(steps, width=4), *map(int, MAP_OPTIONS)]
    record.call(driver.entry_point(name), *head, *axes, *tile, *tail)


@functools.cache  # never unloaded: a captured CUDA graph may outlive the plan
def _function(ordinal: int, code: bytes, entry: str) -> int:
    with driver.using(ordinal):
        module = check(cu.cuModuleLoadData(code))
        function = check(cu.cuModuleGetFunction(module, entry.encode()))
        keys = cu.CUfunction_attribute
        fixed = check(cu.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        limit = driver.describe(ordinal).shared_memory - fixed
        key = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(function, key, limit))
    return int(function)
