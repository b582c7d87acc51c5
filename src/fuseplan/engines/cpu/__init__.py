"""The CPU engines. They write LLVM IR with explicit vectors, through the builder in `ir`."""

from fuseplan.engines.cpu.attention import CpuAttention
from fuseplan.engines.cpu.gemm import Gemm
from fuseplan.engines.cpu.gemv import Gemv
from fuseplan.engines.cpu.grouped import Grouped
from fuseplan.engines.cpu.map import Map
from fuseplan.engines.cpu.planar import Planar
from fuseplan.engines.cpu.reduce import Reduce
from fuseplan.engines.cpu.window import Window
from fuseplan.engines.cpu.winograd import Winograd

ENGINES = (
    Gemm(),
    Gemv(),
    Planar(),
    Grouped(),
    Winograd(),
    Map(),
    Reduce(),
    Window(),
    CpuAttention(),
)
