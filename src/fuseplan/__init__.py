"""fuseplan runs graphs of deep-learning primitives as few, fused kernels, on GPU and CPU."""

from fuseplan import settings as _settings
from fuseplan.errors import BindError as BindError
from fuseplan.errors import DeviceError as DeviceError
from fuseplan.errors import Error as Error
from fuseplan.errors import GraphError as GraphError
from fuseplan.errors import IndexRangeError as IndexRangeError
from fuseplan.errors import PlanFileError as PlanFileError
from fuseplan.errors import UnsupportedError as UnsupportedError
from fuseplan.frontends import ops as _ops
from fuseplan.frontends.fuse import fuse as fuse
from fuseplan.frontends.grad import grad as grad
from fuseplan.frontends.grad import value_and_grad as value_and_grad
from fuseplan.frontends.graph import Graph as Graph
from fuseplan.frontends.graph import reference as reference
from fuseplan.graph.calls import Registry as _Registry
from fuseplan.graph.calls import Tensor as Tensor
from fuseplan.graph.ops import additions as _additions  # noqa: F401
from fuseplan.graph.ops import checking as _checking  # noqa: F401
from fuseplan.graph.ops.activations import *
from fuseplan.graph.ops.arithmetic import *
from fuseplan.graph.ops.arranging import *
from fuseplan.graph.ops.attention import *
from fuseplan.graph.ops.contractions import *
from fuseplan.graph.ops.conversion import *
from fuseplan.graph.ops.einsum import *
from fuseplan.graph.ops.elementary import *
from fuseplan.graph.ops.experts import *
from fuseplan.graph.ops.formulas import *
from fuseplan.graph.ops.indexing import *
from fuseplan.graph.ops.losses import *
from fuseplan.graph.ops.norms import *
from fuseplan.graph.ops.packing import *
from fuseplan.graph.ops.pooling import *
from fuseplan.graph.ops.quantization import *
from fuseplan.graph.ops.randomness import *
from fuseplan.graph.ops.reductions import *
from fuseplan.graph.ops.resizing import *
from fuseplan.graph.ops.scans import *
from fuseplan.graph.ops.sorting import *
from fuseplan.graph.ops.sources import *
from fuseplan.graph.ops.views import *
from fuseplan.graph.sizes import Dim as Dim
from fuseplan.planning.plan import Plan as Plan
from fuseplan.planning.plan import load as load
from fuseplan.planning.samplers import AverageSampler as AverageSampler
from fuseplan.planning.samplers import MedianSampler as MedianSampler
from fuseplan.planning.tuning import find_top as find_top
from fuseplan.runtime.faults import check_indices as check_indices
from fuseplan.runtime.stats import stats as stats
from fuseplan.version import VERSION as _VERSION

__version__ = _VERSION

# The ops that were imported above take tensors. Their exported forms take arrays too.
globals().update(
    {name: _ops.exported(op) for name, op in _Registry.ops.items() if name in globals()}
)

_settings.configure_logging()
