"""The CUDA engines. Each kernel is a file in kernels/; `source` adds what is generated.

Arguments are packed through `structs`, so that a kernel which would misread them does not compile.
"""

from fuseplan.engines.cuda.attention_mma import MmaAttention
from fuseplan.engines.cuda.attention_wgmma import WgmmaAttention
from fuseplan.engines.cuda.depthwise import Depthwise
from fuseplan.engines.cuda.grouped import Grouped
from fuseplan.engines.cuda.halo import Halo
from fuseplan.engines.cuda.map import Map
from fuseplan.engines.cuda.narrow_mma import MmaNarrow
from fuseplan.engines.cuda.narrow_wgmma import WgmmaNarrow
from fuseplan.engines.cuda.reduce import Reduce
from fuseplan.engines.cuda.stem import Stem
from fuseplan.engines.cuda.tiled import Mma, Simt
from fuseplan.engines.cuda.wgmma import Wgmma
from fuseplan.engines.cuda.window import Window

ENGINES = (
    Wgmma(),
    Halo(),
    Stem(),
    Grouped(),
    Depthwise(),
    WgmmaNarrow(),
    MmaNarrow(),
    Mma(),
    Simt(),
    Map(),
    Reduce(),
    Window(),
    WgmmaAttention(),
    MmaAttention(),
)
