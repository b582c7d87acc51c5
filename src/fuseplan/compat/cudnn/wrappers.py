"""The conveniences around pygraph: `graph`, `jit`, `graph_cache` and `Graph`."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

from fuseplan.compat.cudnn import buffers, handles
from fuseplan.compat.cudnn.datatypes import OURS
from fuseplan.compat.cudnn.enums import Word, data_type, heur_mode
from fuseplan.compat.cudnn.errors import translated
from fuseplan.compat.cudnn.graphs import pygraph
from fuseplan.compat.cudnn.operations import DECLARED
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.dtypes import DTypeLike
from fuseplan.runtime.arrays.meta import Array, ArrayMeta

P = ParamSpec("P")
T = TypeVar("T")
Handle: TypeAlias = int | str  # or "auto"
Key: TypeAlias = Tensor | str | int | Array  # a tensor, its name or uid, or its template

# Graph takes these steps itself.
PLANNING = (
    "validate",
    "build",
    "check_support",
    "create_execution",
    "select_",
    "deselect_",
    "execute",
)


@contextlib.contextmanager
def graph(
    handle: int | None,
    name: str = "cudnn_graph",
    io_data_type: DTypeLike = data_type.HALF,
    intermediate_data_type: DTypeLike = data_type.FLOAT,
    compute_data_type: DTypeLike = data_type.FLOAT,
    **options: Any,
) -> Iterator[tuple[pygraph, list[Tensor]]]:
    types = io_data_type, intermediate_data_type, compute_data_type
    yield pygraph(name, *types, handle, **options), []


def jit(
    heur_modes: Word | Sequence[Word] = heur_mode.A, **options: object
) -> Callable[
    [Callable[P, tuple[pygraph, Iterable[Tensor]]]], Callable[P, tuple[pygraph, list[int]]]
]:
    """The function returns (graph, tensors). Its callers get the built graph and their uids."""
    modes = list(heur_modes) if isinstance(heur_modes, Sequence) else [heur_modes]

    def decorate(
        function: Callable[P, tuple[pygraph, Iterable[Tensor]]],
    ) -> Callable[P, tuple[pygraph, list[int]]]:
        @functools.wraps(function)
        def built(*args: P.args, **kwargs: P.kwargs) -> tuple[pygraph, list[int]]:
            described, tensors = function(*args, **kwargs)
            if not described.get_execution_plan_count():
                described.build(modes)
            return described, [tensor.get_uid() for tensor in tensors]

        return built

    return decorate


def graph_cache(
    key_fn: Callable[..., Hashable], maxsize: int = 256
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Remembers results by `key_fn` of the arguments. The oldest goes first."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        results: dict[Hashable, T] = {}

        @functools.wraps(function)
        def remembered(*args: P.args, **kwargs: P.kwargs) -> T:
            key = key_fn(*args, **kwargs)
            result = results[key] if key in results else function(*args, **kwargs)
            results[key] = result
            for oldest in list(results)[: max(0, len(results) - maxsize)]:
                results.pop(oldest, None)
            return result

        return remembered

    return decorate


class Graph:
    """A block in which operations take arrays as templates. Leaving it builds the graph."""

    def __init__(
        self,
        *,
        handle: Handle | None = None,
        inputs: Sequence[Key] | None = None,
        outputs: Sequence[Key] | None = None,
        heuristics: Sequence[Word] | None = None,
        workspace_alloc: bool = True,
        **options: Any,
    ) -> None:
        self._graph = pygraph(handle=None if handle == "auto" else cast(int, handle), **options)
        self._handle, self._heuristics = handle, heuristics or [heur_mode.A, heur_mode.FALLBACK]
        self._allocates, self._given = workspace_alloc, (inputs, outputs)
        self._ports: dict[str, Tensor] = {}  # each operand and result, by its place
        self._inputs: list[Tensor] | None = None
        self._outputs: list[Tensor] = []
        self._is_built = False

    def __enter__(self) -> "Graph":
        if self._is_built:
            raise RuntimeError("this Graph is built already. Make a new one.")
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if kind is not None:
            return
        self._graph.build(self._heuristics)
        self._is_built = True
        if self._given != (None, None):
            self.set_io_tuples(*(each or () for each in self._given))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.startswith(PLANNING):
            raise RuntimeError(f"Graph plans and runs itself, so it has no {name}. Use a pygraph.")
        return (
            functools.partial(self._operate, name)
            if name in DECLARED
            else getattr(self._graph, name)
        )

    def __repr__(self) -> str:
        return repr(self._graph)

    def _operate(self, kind: str, *args: object, **kwargs: object) -> object:
        taken = {each.name for each in self._graph._description.operations}
        if kwargs.get("name") in taken:
            raise ValueError(f"there is an operation named {kwargs['name']!r} already.")
        operation = self._graph._record(kind, args, kwargs)
        for place, key in enumerate(DECLARED[kind].signature.parameters):
            if isinstance(operand := operation.arguments.get(key), Tensor):
                self._ports[f"{operation.name}::{place if place < len(args) else key}"] = operand
        self._ports |= {result.name: result for result in operation.results if result}
        return operation.results[0] if len(operation.results) == 1 else list(operation.results)

    def _find(self, key: Key) -> Tensor:
        tensors = self._graph._description.tensors
        if isinstance(key, str):
            found = self._ports.get(key) or next((x for x in tensors if x.name == key), None)
        elif isinstance(key, int):
            found = next((x for x in tensors if x.uid == key), None)
        else:
            found = (
                key if isinstance(key, Tensor) else self._graph._templates.get(id(key), [None])[-1]
            )
        if found not in tensors:
            raise ValueError(f"the graph has no tensor {key!r:.60}. It has {list(self._ports)}.")
        return found

    def _needed(self) -> list[Tensor]:
        uids = {tensor.uid for tensor in self._graph._planning()[0].tensors.values()}
        return [tensor for tensor in self._graph._description.tensors if tensor.uid in uids]

    def set_io_tuples(self, inputs: Sequence[Key], outputs: Sequence[Key]) -> None:
        """The order of a call's positional arguments, and of its results."""
        if not all(isinstance(each, list | tuple) for each in (inputs, outputs)):
            raise ValueError("inputs and outputs must each be a list or a tuple.")
        given, made = ([self._find(key) for key in each] for each in (inputs, outputs))
        if virtual := [tensor.name for tensor in given + made if tensor.is_virtual]:
            raise ValueError(f"{virtual} are virtual. Call set_output(True) on each result.")
        if missing := [tensor.name for tensor in self._needed() if tensor not in given + made]:
            raise ValueError(f"inputs and outputs must also name {missing}.")
        self._inputs, self._outputs = given, made

    def __call__(
        self, *args: Array, handle: Handle | None = None, workspace: Array = None
    ) -> Array:
        """With arrays, it returns the results. With a dict, it adds those that are missing."""
        if not self._is_built:
            raise RuntimeError("a Graph is built when its with block ends. Call it after that.")
        if len(args) == 1 and isinstance(args[0], dict):
            pack = {self._find(key): value for key, value in args[0].items()}
            made = self._run(pack, handle, workspace)
            args[0].update({tensor.name: array for tensor, array in made.items()})
            return args[0]

        if self._inputs is None or len(args) != len(self._inputs):
            names = [tensor.name for tensor in self._inputs or ()]
            raise ValueError(
                f"it got {len(args)} arrays for the inputs {names}. See set_io_tuples."
            )
        made = self._run(dict(zip(self._inputs, args, strict=True)), handle, workspace)
        results = [made[tensor] for tensor in self._outputs]
        return results[0] if len(results) == 1 else results

    def _run(
        self, pack: dict[Tensor, Array], handle: Handle | None, workspace: Array
    ) -> dict[Tensor, Array]:
        """Returns the outputs that it had to allocate."""
        handle = handle or self._handle
        if handle is None:
            raise RuntimeError("it needs a handle. Pass one to Graph or to the call, or 'auto'.")
        if workspace is None and not self._allocates:
            raise RuntimeError("with workspace_alloc=False, each call needs a workspace.")

        produced = {y for op in self._graph._description.operations for y in op.results}
        if missing := [x.name for x in self._needed() if x not in pack and x not in produced]:
            raise RuntimeError(f"the call lacks the inputs {missing}.")
        with translated("Graph"):
            meta, plan = _leading_meta(pack), self._graph._built(None)
            empty, device = meta.framework.empty, meta.device
            made = {
                y: empty(tuple(y.dim), tuple(y.stride), OURS[y.data_type], device)[0]
                for y in self._needed()
                if y not in pack
            }
            stream = 0 if handle == "auto" else handles.get_stream(cast(int, handle))
            if handle == "auto" and device.kind == "cuda":
                stream = meta.framework.current_stream(device)
            if workspace is None and plan.workspace_size:
                _keeps_alive, workspace = meta.framework.workspace(
                    plan.workspace_size, device, stream
                )
            plan.run(pack | made, workspace, stream)
        return made


def _leading_meta(pack: dict[Tensor, Array]) -> ArrayMeta:
    """Results are of its kind, and on its device."""
    metas = (
        buffers.read(x.label, value).meta for x, value in pack.items() if not x.is_pass_by_value
    )
    meta = next(filter(None, metas), None)
    if meta is None:
        raise RuntimeError("a Graph takes arrays, not addresses. Use a pygraph for those.")
    return meta
