"""JAX arrays. They are immutable, so results are written first and imported afterwards."""

import jax
import jax.numpy as jnp

from fuseplan.dtypes import DType
from fuseplan.errors import BindError
from fuseplan.layout import Shape, Strides, is_dense
from fuseplan.runtime.arrays.foreign import Foreign
from fuseplan.runtime.arrays.host import NUMPY
from fuseplan.runtime.arrays.meta import Array, ArrayMeta
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.steps import LEGACY_STREAM


class Result:
    """JAX's own memory, which our kernels fill. Importing it makes JAX wait for them."""

    def __init__(self, shape: Shape, strides: Strides, dtype: DType, device: Device) -> None:
        self._ordinal = device.ordinal
        self._order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], -shape[axis]))
        if not is_dense(shape, strides):
            raise BindError(f"JAX holds only compact arrays, not strides {strides} of {shape}.")
        stored = [shape[axis] for axis in self._order]
        gpus = [
            gpu
            for gpu in jax.local_devices(backend="cuda")
            if gpu.local_hardware_id == device.ordinal
        ]
        with jax.ensure_compile_time_eval():  # a jitted function may call us on its constants
            self.memory = jnp.zeros(stored, dtype.numpy, device=gpus[0])

    def __dlpack_device__(self) -> object:
        return self.memory.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: object) -> object:
        from fuseplan.runtime.cuda import driver

        driver.order(self._ordinal, LEGACY_STREAM, stream or 0)
        return self.memory.__dlpack__(stream=LEGACY_STREAM)

    def imported(self) -> Array:
        array = jax.dlpack.from_dlpack(self)
        back = [self._order.index(axis) for axis in range(array.ndim)]
        return array if back == sorted(back) else array.transpose(back)


class Jax(Foreign):
    name = "JAX"
    is_immutable = True

    def read(self, array: Array) -> tuple[int, ArrayMeta]:
        if isinstance(array, jax.core.Tracer):
            raise BindError("it is a JAX tracer. Call a fused function, or a plan outside jit.")
        return super().read(array)

    def empty(
        self, shape: Shape, strides: Strides, dtype: DType, device: Device
    ) -> tuple[Array, int]:
        if dtype.bits == 64 and not jax.config.jax_enable_x64:
            raise BindError(
                f"a result is {dtype}, which JAX would silently narrow. Cast it to 32 bits, or"
                " call jax.config.update('jax_enable_x64', True)."
            )
        if device == CPU:
            return NUMPY.empty(shape, strides, dtype, device)
        result = Result(shape, strides, dtype, device)
        return result, int(self.read(result.memory)[0])

    def finish(self, results: list[Array], device: Device) -> list[Array]:
        if device == CPU:
            return [jax.device_put(result, jax.devices("cpu")[0]) for result in results]
        return [result.imported() for result in results]


JAX = Jax()
