"""The CPU engines. They write LLVM IR with explicit vectors, through the builder in `ir`."""

from fuseplan.engines.cpu.gemm import Gemm
from fuseplan.engines.cpu.map import Map
from fuseplan.engines.cpu.reduce import Reduce
from fuseplan.engines.cpu.window import Window

ENGINES = (Gemm(), Map(), Reduce(), Window())
