"""pygraph: a description, and the life of its plans."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, SupportsIndex, TypeAlias, TypeVar

from fuseplan.compat.cudnn import enums, handles, plans
from fuseplan.compat.cudnn.builder import Builder
from fuseplan.compat.cudnn.datatypes import _library_type
from fuseplan.compat.cudnn.description import Description
from fuseplan.compat.cudnn.enums import (
    Word,
    behavior_note,
    build_plan_policy,
    heur_mode,
    numerical_note,
)
from fuseplan.compat.cudnn.errors import cudnnGraphNotSupportedError, theirs, translated
from fuseplan.compat.cudnn.keywords import also_named
from fuseplan.compat.cudnn.lowering import Lowered, Variant
from fuseplan.compat.cudnn.overrides import Override
from fuseplan.compat.cudnn.plans import Plan
from fuseplan.compat.cudnn.tensors import Tensor, integers
from fuseplan.dtypes import DTypeLike
from fuseplan.errors import Error
from fuseplan.runtime import devices
from fuseplan.runtime.arrays.meta import Array
from fuseplan.runtime.devices import CPU, Device

T = TypeVar("T")
VariantPack: TypeAlias = Collection[Array]  # buffers by tensor or uid, or in the order of some uids
Uids: TypeAlias = Collection[SupportsIndex]
PerTensor: TypeAlias = Collection[Iterable[SupportsIndex]]  # dims or strides, for each uid
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError, ZeroDivisionError)


class pygraph(Builder):
    """Each step of planning also takes the earlier ones that the program has left out."""

    def __init__(
        self,
        name: str = "test_graph",
        io_data_type: DTypeLike = None,
        intermediate_data_type: DTypeLike = None,
        compute_data_type: DTypeLike = None,
        handle: int | None = None,
        sm_count: int | None = None,
        sm_version: int | None = None,
        kernel_cache: handles.KernelCache | None = None,
        device_property: handles.DeviceProperties | None = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
        cuda_graph_retention: Word | None = None,
        *,
        is_cuda_graph_replay_expected: bool = False,
    ) -> None:
        given = io_data_type, intermediate_data_type, compute_data_type
        io, intermediate, compute = map(_library_type, given)
        super().__init__(Description(name, io, intermediate, compute))
        self._handle, self._kernel_cache = handle, kernel_cache
        self._is_dynamic = is_dynamic_shape_enabled or kernel_cache is not None
        self._selection = plans.Selection()
        self._lowered: Lowered | None = None
        self._current: Plan | None = None
        self.plans: list[Plan] = []

    # From a description to a list of plans

    def validate(self) -> None:
        self._lower()

    def build_operation_graph(self) -> None:
        self._lowered, self._current, self.plans = self._lower(), None, []

    def _lower(self) -> Lowered:
        lowered = Lowered(self._completed())
        self._description.fill_in(lowered.description)
        return lowered

    def _planning(self) -> tuple[Lowered, Device]:
        if self._lowered is None:
            self._lowered = self._lower()
        with translated("planning"):
            self._device = self._device or devices.resolve("auto")[1]
        return self._lowered, self._device or CPU

    def create_execution_plans(self, heuristics: Iterable[Word] | None = None) -> None:
        cached = self._kernel_cache.plans.get(str(self.key()), []) if self._kernel_cache else []
        for mode in heuristics or [heur_mode.A]:
            enums.checked(mode, heur_mode, "create_execution_plans")
            with translated("create_execution_plans"):
                found = plans.listed(*self._planning(), mode, cached)
            self.plans += [Plan(candidate, *self._planning()) for candidate in found]

    def get_engine_count(self) -> int:
        return len(plans.by_engine(*self._planning()))

    def get_knobs_for_engine(self, engine: int) -> list[plans.knob]:
        return plans.knobs_of(_at(plans.by_engine(*self._planning()), engine, "engine"))

    def create_execution_plan(self, engine_id: int, knobs: Mapping[Word, int]) -> None:
        if others := set(knobs) - {enums.knob_type.KERNEL_CFG}:
            raise RuntimeError(f"engine {engine_id} has only the knob KERNEL_CFG, not {others}.")
        found = _at(plans.by_engine(*self._planning()), engine_id, "engine")
        self.plans.append(_at(found, knobs.get(enums.knob_type.KERNEL_CFG, 0), "KERNEL_CFG"))

    def get_engine_and_knobs_at_index(self, index: int) -> tuple[int, dict[Word, int]]:
        name = _at(self.plans, index, "plan").name
        for engine, found in enumerate(plans.by_engine(*self._planning())):
            for place in (place for place, plan in enumerate(found) if plan.name == name):
                return engine, {enums.knob_type.KERNEL_CFG: place}
        raise RuntimeError(f"plan {index} ({name}) cannot be chosen by hand.")

    # Filters

    def select_numeric_notes(self, notes: Iterable[Word]) -> "pygraph":
        self._selection.required |= _notes(notes, numerical_note)
        return self

    def select_behavior_notes(self, notes: Iterable[Word]) -> "pygraph":
        self._selection.required |= _notes(notes, behavior_note)
        return self

    def deselect_numeric_notes(self, notes: Iterable[Word]) -> "pygraph":
        self._selection.barred |= _notes(notes, numerical_note)
        return self

    def deselect_behavior_notes(self, notes: Iterable[Word]) -> "pygraph":
        self._selection.barred |= _notes(notes, behavior_note)
        return self

    def deselect_workspace_greater_than(self, workspace_limit: int) -> "pygraph":
        self._selection.workspace = workspace_limit
        return self

    def deselect_engines(self, engine_names: Iterable[str]) -> "pygraph":
        self._selection.names += engine_names
        return self

    def _allowed(self, listed: list[Plan]) -> list[Plan]:
        device = self._planning()[1]
        objections = {plan: self._selection.objection(plan, device) for plan in listed}
        if None not in objections.values():
            reasons = "; ".join(f"{plan.name}: {why}" for plan, why in objections.items())
            raise cudnnGraphNotSupportedError(f"every plan is barred. Relax a filter. {reasons}.")
        return [plan for plan, why in objections.items() if why is None]

    # Building

    def check_support(self) -> None:
        if not self.plans:
            self.create_execution_plans()
        self._allowed(self.plans)

    def build_plans(self, policy: Word = build_plan_policy.HEURISTICS_CHOICE) -> None:
        self.check_support()
        first, *others = self._allowed(self.plans)
        builds_all = enums.checked(policy, build_plan_policy, "policy") is build_plan_policy.ALL
        chosen = self._current if self._current in (first, *others) else first
        for plan in [*([first, *others] if builds_all else []), chosen]:
            self._build(plan)

    def build_plan_at_index(self, index: int) -> None:
        self._build(*self._allowed([_at(self.plans, index, "plan")]))

    def select_plan(self, index: int) -> "pygraph":
        self._current = _at(self.plans, index, "plan")
        return self

    def _build(self, plan: Plan) -> None:
        with translated(plan.name):
            plan.build()
        self._current = plan
        if self._kernel_cache:
            self._kernel_cache.note(self.key(), plan.name)

    def build(self, heuristics: Iterable[Word] | None = None) -> None:
        self.build_operation_graph()
        self.create_execution_plans(heuristics)
        self.build_plans()

    # Queries

    def get_execution_plan_count(self) -> int:
        return len(self.plans)

    def get_plan_name_at_index(self, index: int) -> str:
        return _at(self.plans, index, "plan").name

    def get_behavior_notes(self) -> list[Word]:
        return self.get_behavior_notes_for_plan_at_index(self.plans.index(self._built(None)))

    def get_behavior_notes_for_plan_at_index(self, index: int) -> list[Word]:
        return [note for note in behavior_note if note in _at(self.plans, index, "plan").notes]

    def get_workspace_size(self, handle: int | None = None, *args: Any, **kwargs: Any) -> int:
        return self.get_workspace_size_plan_at_index(None, handle, *args, **kwargs)

    def get_workspace_size_plan_at_index(
        self, index: int | None, handle: int | None = None, *args: Any, **kwargs: Any
    ) -> int:
        plan, overrides = self._built(index), _overrides(*args, **kwargs)
        with translated(plan.name):
            return plan.variant(Variant(overrides), self._planning()[1])[1].workspace_size

    def key(self) -> int:
        return self._completed().key(with_sizes=not self._is_dynamic)

    def query_tensor_attributes_of_uid(self, uid: int) -> Tensor:
        for tensor in (tensor for tensor in self._description.tensors if tensor.uid == uid):
            return dataclasses.replace(tensor, on_claim=None)
        raise RuntimeError(f"the graph has no tensor with uid {uid}.")

    def _built(self, index: int | None) -> Plan:
        plan = self._current if index is None else _at(self.plans, index, "plan")
        if plan is None or not plan.is_built:
            raise RuntimeError("that plan is not built. Call build_plans or build_plan_at_index.")
        return plan

    # Running

    @also_named(tensor_to_device_buffer="tensor_dict")
    def execute(
        self,
        tensor_dict: VariantPack,
        workspace: Array = None,
        handle: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Queues the work on the handle's stream. `_run` has the further parameters."""
        plan = self._current
        if plan is None or not plan.is_built:
            self.build_plans()
            plan = self._built(None)
        if args or kwargs:  # passing on none takes time too
            return self._run(plan, tensor_dict, workspace, handle, *args, **kwargs)
        return self._run(plan, tensor_dict, workspace, handle)

    @also_named(tensor_to_device_buffer="tensor_dict")
    def execute_plan_at_index(
        self,
        tensor_dict: VariantPack,
        workspace: Array = None,
        index: int = 0,
        handle: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._run(self._built(index), tensor_dict, workspace, handle, *args, **kwargs)

    def _run(
        self,
        plan: Plan,
        pack: VariantPack,
        workspace: Array,
        handle: int | None,
        override_uids: Uids | None = None,
        override_shapes: PerTensor | None = None,
        override_strides: PerTensor | None = None,
        tensor_uids: Uids | None = None,
    ) -> None:
        """With `tensor_uids`, the pack is a list of their buffers."""
        if tensor_uids is not None:
            pack = _paired(tensor_uids, pack)
        handle = handle or self._handle
        stream = handles.get_stream(handle) if handle else None
        overrides = _overrides(override_uids, override_shapes, override_strides)
        try:  # `translated` would add a microsecond to each call
            plan.run(pack, workspace, stream, overrides)
        except Error as error:
            raise theirs(error, "execute") from error

    def populate_cuda_graph(
        self, handle: int, variant_pack: VariantPack, workspace: Array, cuda_graph: int
    ) -> None:
        self._capture(variant_pack, workspace, int(cuda_graph), replaces=False)

    def update_cuda_graph(
        self, handle: int, variant_pack: VariantPack, workspace: Array, cuda_graph: int
    ) -> None:
        self._capture(variant_pack, workspace, int(cuda_graph), replaces=True)

    def _capture(
        self, pack: VariantPack, workspace: Array, cuda_graph: int, replaces: bool
    ) -> None:
        plan, device = self._built(None), self._planning()[1]
        if device == CPU:
            raise cudnnGraphNotSupportedError("a CUDA graph needs a plan for a GPU. Use execute.")
        from fuseplan.runtime.cuda.graphs import capturing

        with (
            translated("cuda_graph"),
            capturing(device.ordinal, cuda_graph, replaces) as stream,
        ):
            plan.run(pack, workspace, stream)

    # Storing

    def serialize(
        self, *, as_bytes: bool = False, include_kernels: bool = True
    ) -> bytes | list[int]:
        """The description and the chosen plan's name. There is no machine code in it."""
        plan = self._built(None)
        rounds = numerical_note.DOWN_CONVERT_INPUTS in plan.notes
        description = self._planning()[0].description.to_json()
        stored = {"graph": description, "plan": plan.name, "tf32": rounds}
        data = json.dumps(stored).encode()
        return data if as_bytes else list(data)

    def deserialize(
        self, handle_: Any = None, pyobj: Any = None, enforce_precompiled: bool = False
    ) -> None:
        """Takes (data) or (handle, data). A string is a description alone, as repr gives it."""
        handle, data = (None, handle_) if pyobj is None else (handle_, pyobj)
        if data is None or isinstance(data, int):
            raise TypeError("deserialize takes (data) or (handle, data).")
        if enforce_precompiled and isinstance(data, str):
            raise RuntimeError(
                "enforce_precompiled requires plan serialization, and a string has no plan."
                " Pass what serialize() gave."
            )
        try:
            stored = (
                {"graph": json.loads(data)} if isinstance(data, str) else json.loads(bytes(data))
            )
            description = Description.from_json(stored["graph"])
            lowered = Lowered(description) if "plan" in stored else None
        except MALFORMED as error:
            raise RuntimeError(f"this is no graph that fuseplan serialized: {error!r}.") from None

        self._description, self._lowered, self._current, self.plans = description, lowered, None, []
        self._handle = handle or self._handle
        if lowered:
            with translated("deserialize"):
                found = plans.ranked(*self._planning(), allow=["tf32"] * bool(stored.get("tf32")))
            candidate = next((each for each in found if each.name == stored["plan"]), found[0])
            self.plans = [Plan(candidate, *self._planning())]
            self._build(self.plans[0])


def _at(items: list[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise RuntimeError(f"there is no {what} {index}; the graph has {len(items)}.")
    return items[index]


def _notes(notes: Iterable[Word], kind: type[Word]) -> set[Word]:
    return {enums.checked(note, kind, "a filter") for note in notes}


def _paired(uids: Uids, buffers: Collection[Array]) -> dict[SupportsIndex, Array]:
    if not len(set(uids)) == len(uids) == len(buffers):
        raise ValueError(
            f"tensor_uids is {uids}, but needs one for each of {len(buffers)} buffers."
        )
    return dict(zip(uids, buffers, strict=True))


def _overrides(
    override_uids: Uids | None = None,
    override_shapes: PerTensor | None = None,
    override_strides: PerTensor | None = None,
) -> tuple[Override, ...]:
    if override_uids is None and override_shapes is None and override_strides is None:
        return ()
    lists = [each or () for each in (override_uids, override_shapes, override_strides)]
    if len({len(each) for each in lists}) > 1:
        raise ValueError("override_uids, override_shapes and override_strides differ in length.")
    return tuple(
        (int(uid), tuple(integers(shape)), tuple(integers(strides)))
        for uid, shape, strides in zip(*lists, strict=True)
    )
