"""Launches steps on a GPU. Nothing here waits for the device."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cu

from fuseplan.runtime.arguments import MAP_WORDS, Template
from fuseplan.runtime.cuda import driver
from fuseplan.runtime.cuda.driver import check
from fuseplan.runtime.steps import Step, TensorMap

# A structure with a tensor map is padded to 64 bytes, all of which the driver reads. The last
# spare word is the list of argument pointers.
SPARE_WORDS = 9
REMEMBERED = 64  # addresses for each tensor map, and streams for each step

_launch = cu.cuLaunchKernelEx


@functools.cache  # never unloaded: a captured CUDA graph may outlive the plan
def _function(ordinal: int, code: bytes) -> Any:
    with driver.using(ordinal):
        module = check(cu.cuModuleLoadData(code))
        function = check(cu.cuModuleGetFunction(module, b"kernel"))
        keys = cu.CUfunction_attribute
        fixed = check(cu.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        limit = driver.describe(ordinal).shared_memory - fixed
        key = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(function, key, limit))
    return function


class Encoder(dict[int, bytes]):
    """A recipe's tensor maps, by the address of the slot that it points into."""

    def __init__(self, ordinal: int, recipe: TensorMap) -> None:
        self._ordinal, self._offset = ordinal, recipe.address.offset
        kind = "CU_TENSOR_MAP_DATA_TYPE_" + {2: "UINT16", 4: "TFLOAT32"}[recipe.width]
        self._head = (getattr(cu.CUtensorMapDataType, kind), len(recipe.sizes))
        steps = [1] * len(recipe.sizes)
        tile: tuple[Any, ...] = ([cu.cuuint32_t(size) for size in recipe.box],)
        self._encode = cu.cuTensorMapEncodeTiled
        if recipe.corners:
            lower, upper, steps[1:-1] = map(list, zip(*recipe.corners, strict=True))
            tile = (lower, upper, *recipe.box)
            self._encode = cu.cuTensorMapEncodeIm2col
        self._tail = (
            [cu.cuuint64_t(size) for size in recipe.sizes],
            [cu.cuuint64_t(stride) for stride in recipe.strides],
            *tile,
            [cu.cuuint32_t(step) for step in steps],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which is zeros
        )

    def __missing__(self, address: int) -> bytes:
        if len(self) >= REMEMBERED:
            self.clear()
        with driver.using(self._ordinal):
            encoded = check(self._encode(*self._head, address + self._offset, *self._tail))
        self[address] = data = ctypes.string_at(encoded.getPtr(), 8 * MAP_WORDS)
        return data


_encoder = functools.lru_cache(1024)(Encoder)  # a layer's weights serve every shape of its input


class Geometry(dict[int, Any]):
    """A step's launch configurations, by stream."""

    def __init__(self, blocks: int, threads: int, shared: int, overlaps: bool) -> None:
        self._sizes, self._overlaps = (blocks, threads, shared), overlaps

    def __missing__(self, stream: int) -> Any:
        if len(self) >= REMEMBERED:
            self.clear()
        config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = self._sizes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream = cu.CUstream(stream)
        if self._overlaps:
            # The kernel may start while the one before it ends. It waits before touching memory.
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        self[stream] = config
        return config


_geometry = functools.lru_cache(1024)(Geometry)


class CudaLauncher:
    def __init__(self, steps: Sequence[Step], binaries: Mapping[str, bytes], ordinal: int) -> None:
        self._ordinal = ordinal
        self._context = int(driver.context(ordinal))
        self._has_rivals = driver.device_count() > 1  # another GPU may be the current one
        overlaps = driver.describe(ordinal).capability >= 90
        self._steps = []
        for step in steps:
            template = Template(step.arguments, SPARE_WORDS)
            maps = [(8 * word, m.address.slot, _encoder(ordinal, m)) for word, m in template.maps]
            function = _function(ordinal, binaries[step.source])
            geometry = _geometry(step.blocks, step.threads, step.shared_memory, overlaps)
            self._steps.append((template, maps, function, geometry))

    def prepare(self, slots: Sequence[int]) -> list[Any]:
        launches = []
        for template, maps, function, geometry in self._steps:
            words = template.fill(slots)
            words[-1] = address = ctypes.addressof(words)
            if maps:
                view = memoryview(words).cast("B")
                for start, slot, encoder in maps:
                    view[start : start + 8 * MAP_WORDS] = encoder[slots[slot]]
            launches.append((geometry, function, address + 8 * (len(words) - 1), words))
        return launches

    def launch(self, launches: list[Any], stream: int) -> None:
        if self._has_rivals and int(cu.cuCtxGetCurrent()[1] or 0) != self._context:
            with driver.using(self._ordinal):
                return self.launch(launches, stream)
        for geometry, function, pointers, _ in launches:
            if _launch(geometry[stream], function, pointers, 0)[0]:
                with driver.using(self._ordinal):  # a new thread has no context yet
                    check(_launch(geometry[stream], function, pointers, 0))
