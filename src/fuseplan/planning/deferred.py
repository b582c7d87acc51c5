"""A trusted plan file with Dims, which is planned only for the sizes that its calls have.

Going through all sizes again, as building did, would take a model's server many seconds to start.
"""

from collections.abc import Callable

from fuseplan.graph.graph import Graph
from fuseplan.lazy import cached_property
from fuseplan.planning.buckets import ShapeBuckets
from fuseplan.planning.drafts import Draft
from fuseplan.planning.launches import Launches
from fuseplan.planning.specializer import Specializer
from fuseplan.runtime.devices import Device
from fuseplan.symbolic import Sizes


class DeferredBuckets:
    def __init__(
        self,
        graph: Graph,
        device: Device,
        specializer: Specializer,
        binary: Callable[[str], bytes | None],
        workspace_size: int,
        whole: Callable[[], ShapeBuckets],
    ) -> None:
        """The kernels and the workspace are those that building found."""
        self._specializer, self.binary, self._whole = specializer, binary, whole
        self.graph, self.device, self.target = graph, device, specializer.target
        self.workspace_size = workspace_size

    @cached_property
    def whole(self) -> ShapeBuckets:
        return self._whole()

    def draft_at(self, sizes: Sizes) -> Draft:
        if sizes == self._specializer.maxima:  # where its choices may have been tuned
            return self.whole.largest
        return self._specializer.draft_at(sizes, self._serves)

    def _serves(self, launches: Launches, needs: int) -> bool:
        return needs <= self.workspace_size and all(map(self.binary, launches.sources))
