"""fuseplan.compat.cudnn, against PyTorch, and against NVIDIA's package where it is installed."""

import json
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cudnn_programs import CHANNELS, FLOAT, HALF, IMAGE, PROGRAMS, SAME, Case, convolution, product
from support import TESTS, assert_within, python

import fuseplan as fp
import fuseplan.compat.cudnn as cudnn
from fuseplan.compat.cudnn.operations import DECLARED

TYPES, MODES = cudnn.data_type, cudnn.heur_mode
FIXTURES = TESTS / "fixtures"


def assert_close(result, expected, roundings=1):
    """Each rounding allows a last place of 16 bits, or of TF32."""
    step = max(torch.finfo(result.dtype).eps, 2.0**-10) if result.is_floating_point() else 0
    bound = roundings * step * (expected.abs() + expected.abs().mean())
    assert_within(result.double().numpy(), expected.double().numpy(), bound.double().numpy())


def results(package, device, name):
    case = Case(package, device)
    PROGRAMS[name](case)
    return case.run()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_pytorchs_result(device, name):
    for result, expected in results(cudnn, device, name):
        assert_close(result, expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_nvidias_result(gpu, name, needs):
    nvidia = needs("cudnn")
    try:
        theirs = results(nvidia, "cuda", name)
    except (nvidia.cudnnGraphNotSupportedError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "CUDNN_STATUS_NOT_SUPPORTED" not in str(error):
            raise
        pytest.skip(f"cuDNN {nvidia.backend_version()} has no engine for {name}")
    for (result, _), (their_result, _) in zip(results(cudnn, "cuda", name), theirs, strict=True):
        assert_close(result, their_result.double(), roundings=3)


def test_a_float_intermediate_keeps_every_bit(device):
    case = Case(cudnn, device)
    (a, left), (b, right) = (case.given(torch.randint(20, 60, (2, 64, 64))) for _ in "ab")
    sums = case.graph.reduction(case.graph.matmul(a, b), cudnn.reduction_mode.ADD)
    case.output(sums, (left @ right).sum(1, keepdim=True), FLOAT)
    for result, expected in case.run():
        assert torch.equal(result.double(), expected)


def test_the_programs_cover_every_operation():
    cases = [Case(cudnn, "cpu") for _ in PROGRAMS]
    for case, program in zip(cases, PROGRAMS.values(), strict=True):
        program(case)
    used = {op["kind"] for case in cases for op in json.loads(repr(case.graph))["operations"]}
    elsewhere = ("resample", "sdpa", "block_scale", "moe", "rope", "_callback_operand")
    assert not [kind for kind in DECLARED.keys() - used if not kind.startswith(elsewhere)]


def test_install_makes_it_the_module_cudnn():
    program = """
        import fuseplan.compat.cudnn as ours
        ours.install()
        import cudnn, cudnn.experimental.ops
        from cudnn._compiled_module import convolution_mode
        from cudnn.datatypes import _torch_to_cudnn_data_type
        print(cudnn is ours, convolution_mode.CONVOLUTION, cudnn.backend_version() >= 92200)
    """
    assert python(program) == "True convolution_mode.CONVOLUTION True\n"


# Describing


def graph_of(**options):
    return cudnn.pygraph(io_data_type=TYPES.HALF, compute_data_type=TYPES.FLOAT, **options)


def test_default_dims_strides_names_and_types():
    g = graph_of(intermediate_data_type=TYPES.FLOAT)
    x, w = g.tensor([2, 4, 6, 6], [200, 48, 8, 1]), g.tensor([8, 4, 3, 3])
    found = {
        "relu": (g.relu(x, name="relu"), "::OUT_0", [200, 48, 8, 1]),
        "conv": (g.conv_fprop(x, w, [1, 1], [1, 1], [1, 1], name="conv"), "::Y", [288, 1, 48, 8]),
        "matmul": (g.matmul(x, x, name="matmul"), "::C", [144, 36, 6, 1]),
        "stats": (g.genstats(x, name="stats")[1], "_sq_sum_output", [4, 1, 4, 4]),
        "part": (g.slice(x, [slice(None, None, 2)] * 4, name="part"), "::Y", [400, 96, 16, 2]),
        "turn": (g.transpose(x, [3, 0, 1, 2], name="turn"), "::Y", [1, 200, 48, 8]),
    }
    rows = g.reduction(g.tensor([2, 3, 5]), cudnn.reduction_mode.ADD).set_dim([2, 3, 1])
    assert rows.get_is_virtual() and rows.get_stride() == []
    rows.set_output(True)
    g.validate()

    assert (rows.get_stride(), rows.get_data_type()) == ([3, 1, 3], TYPES.HALF)
    assert found["conv"][0].get_data_type() == TYPES.FLOAT
    for name, (tensor, suffix, strides) in found.items():
        assert (tensor.get_name(), tensor.get_stride()) == (name + suffix, strides)


def test_uids():
    g = graph_of()
    a, b = g.tensor([4]), g.tensor([4], uid=0)
    y = g.add(a, b).set_output(True).set_uid(a.get_uid())
    assert len({a.get_uid(), b.get_uid(), y.get_uid()}) == 3 and b.get_uid() == 0
    g.validate()
    assert g.query_tensor_attributes_of_uid(y.get_uid()).get_dim() == [4]
    a.set_uid(0)
    with pytest.raises(RuntimeError, match="all have uid 0"):
        g.validate()


def test_the_keywords_of_every_release():
    g = graph_of()
    x = g.tensor([2, 4, 6, 6]).set_name(name="x").set_data_type(dtype=FLOAT)
    twin = g.tensor_like(template=x, is_virtual=True)
    assert (x.get_name(), x.get_data_type()) == ("x", TYPES.FLOAT)
    assert twin.get_dim() == x.get_dim() and twin.get_is_virtual()
    with pytest.raises(TypeError, match="multiple values"):
        g.tensor_like(input=x, template=x)

    sums = g.reduction(x, cudnn.reduction_mode.ADD, out_dims=[2, 4, 1, 1])
    _, squares = g.genstats(x, out_dims={"sq_sum": [1, 4, 1, 1]})
    assert (sums.get_dim(), squares.get_dim()) == ([2, 4, 1, 1], [1, 4, 1, 1])
    with pytest.raises(TypeError, match=r"out_dims has \['mean'"):
        g.genstats(x, out_dims={"mean": [1, 4, 1, 1]})


@pytest.mark.parametrize(
    "describe, error, words",
    [
        (lambda g, x: g.add(x, g.tensor([5, 3])), ValueError, "add.0.*broadcast"),
        (lambda g, x: g.conv_fprop(x, x, padding=[0, 0]), ValueError, "stride is \\[\\]"),
        (lambda g, x: g.conv_wgrad(x, x, **SAME), ValueError, "set_dim"),
        (lambda g, x: g.matmul(x, x).set_dim([9, 9, 9, 9]), ValueError, "has dims"),
        (lambda g, x: g.relu(g.tensor([4], is_virtual=True)), ValueError, "no operation"),
        (lambda g, x: g.relu(graph_of().tensor([4])), ValueError, "another graph"),
        (lambda g, x: g.relu(x, slope=1), TypeError, "slope"),
        (lambda g, x: g.relu(3), TypeError, "takes a tensor"),
        (lambda g, x: g.reduction(x, "sum"), TypeError, "reduction_mode"),
        (lambda g, x: g.sdpa_mxfp8(x, x, x), cudnn.cudnnGraphNotSupportedError, "attention"),
        (lambda g, x: cudnn.ops.causal_conv1d(x), cudnn.cudnnGraphNotSupportedError, "conv1d"),
        (
            lambda g, x: g.relu(x.set_data_type(cudnn.data_type.INT8x4)),
            cudnn.cudnnGraphNotSupportedError,
            "INT8x4",
        ),
    ],
)
def test_errors_have_their_types(describe, error, words):
    g = graph_of()
    with pytest.raises(error, match=words):
        describe(g, g.tensor([2, 2, 4, 4])).set_output(True)
        g.validate()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64])
def test_with_no_compute_type_it_is_as_wide_as_the_io_type(device, dtype):
    g = cudnn.pygraph(io_data_type=dtype)
    a, b = g.tensor([1], data_type=torch.int32), g.tensor([1], data_type=torch.int32)
    y = g.add(a, b).set_output(True)
    x = torch.tensor([2**24 + 1], dtype=torch.int32, device=device)
    result = torch.zeros(1, dtype=dtype, device=device)
    g.execute({a: x, b: x, y: result}, None)
    assert result.item() == 2**25 + 2


def test_a_view_of_a_slice_must_keep_to_its_elements(device):
    def halves(dims, strides):
        case = Case(cudnn, device)
        x, values = case.normal((4, 16))
        view = case.graph.reshape(case.graph.slice(x, [slice(None), slice(8, None)]))
        view.set_dim(dims).set_stride(strides)
        case.output(case.graph.identity(view), values[:, 8:].reshape(dims))
        return case.run()

    for result, expected in halves([4, 2, 4], [16, 4, 1]):
        assert torch.equal(result.double(), expected)
    with pytest.raises(ValueError, match=r"other memory.*LOGICAL"):
        halves([2, 16], [16, 1])


# Buffers


def built(describe, *dims, dtype=TYPES.FLOAT):
    g = cudnn.pygraph(io_data_type=dtype, compute_data_type=dtype)
    inputs = [g.tensor(each) for each in dims]
    outputs = [y.set_output(True) for y in describe(g, *inputs)]
    g.build()
    return g, *inputs, *outputs


def test_buffers_bind_by_address(device):
    g, a, b, y = built(lambda g, a, b: [g.matmul(a, b)], [1, 4, 8], [1, 8, 4])
    left, right = torch.arange(33.0, device=device), torch.ones(64, device=device)
    result = torch.zeros(40, dtype=torch.int16, device=device)
    g.execute({a: left[1:], b.get_uid(): right.data_ptr(), y: result, None: 0, 99: left}, None)
    assert result[:32].view(FLOAT).tolist() == [n for n in (36, 100, 164, 228) for _ in range(4)]

    with pytest.raises(ValueError, match="spans 128 bytes, but its buffer has 124"):
        g.execute({a: left[2:], b: right, y: result}, None)
    with pytest.raises(ValueError, match="lacks tensor"):
        g.execute({a: left, y: result}, None)


def test_execute_builds_and_takes_a_list_of_buffers(device):
    g = cudnn.pygraph(io_data_type=FLOAT)
    a = g.tensor([8])
    y = g.neg(a).set_output(True)
    x, result = torch.ones(8, device=device), torch.zeros(8, device=device)

    g.execute([result, x], None, tensor_uids=[y.get_uid(), a.get_uid()])
    assert (result == -1).all()
    g.execute(tensor_to_device_buffer={a: x + 1, y: result}, workspace=None)
    assert (result == -2).all()
    with pytest.raises(ValueError, match="one for each of 2 buffers"):
        g.execute([result, x], None, tensor_uids=[y.get_uid()] * 2)


def test_a_repeated_call_sees_what_changed(device):
    g = cudnn.pygraph(io_data_type=FLOAT)
    a, k = g.tensor([64]), g.tensor([1], is_pass_by_value=True)
    y = g.mul(a, k).set_output(True)
    x, factor = torch.arange(128.0, device=device), torch.ones(1)
    result = torch.empty(64, device=device)

    for start in (0, 0, 0, 0, 64, 3, 3, 3, 0, 0):
        x, factor = x.add_(1), factor.add_(1)
        g.execute({a: x[start:], k: factor, y: result}, None)
        assert torch.equal(result, x[start : start + 64] * factor.item())
    with pytest.raises(ValueError, match="its buffer has 252"):
        g.execute({a: x[:63], k: factor, y: result}, None)


def test_a_call_in_a_loop_is_recognized_by_its_keys_shapes_and_overrides(device):
    g, a, b, y = built(lambda g, a, b: [g.sub(a, b)], [8], [8])
    x, ones, result = (torch.full((8,), value, device=device) for value in (3.0, 1.0, 0.0))
    alive = weakref.ref(x)

    def run(pack, **overrides):
        g.execute(pack, None, **overrides)
        return result.tolist()

    uids = [tensor.get_uid() for tensor in (a, b, y)]
    half = {"override_uids": uids, "override_shapes": [[4]] * 3, "override_strides": [[1]] * 3}
    for first, second, overrides, expected in [
        (a, b, {}, [2] * 8),
        (b, a, {}, [-2] * 8),
        (b, a, half, [-2] * 4 + [0] * 4),
        (b, a, {}, [-2] * 8),
    ]:
        for _ in range(4):
            assert run({first: x, second: ones, y: result.zero_()}, **overrides) == expected

    with pytest.raises(ValueError, match="its buffer has 16"):
        run({b: x.resize_(4), a: ones, y: result})
    del x
    assert alive() is None


def test_a_plan_ignores_later_changes_to_its_graph(device):
    g, a, y = built(lambda g, a: [g.neg(a)], [8])
    a.set_dim([4]), y.set_dim([4]), g.abs(a).set_output(True)
    again = cudnn.pygraph()
    again.deserialize(g.serialize())

    x = torch.arange(9.0, device=device)
    for graph, start in ((g, 0), (g, 1), (again, 0)):  # an unaligned buffer is planned anew
        result = torch.full((8,), torch.nan, device=device)
        graph.execute({a: x[start:], y: result}, None)
        assert torch.equal(result, -x[start : start + 8])


def test_outputs_over_inputs_see_the_old_values(device):
    g = cudnn.pygraph(io_data_type=FLOAT)
    left, right = (g.tensor([300, 64], [128, 1]) for _ in range(2))
    results = g.sub(left, right), g.add(left, right)
    outputs = [y.set_output(True) for y in results]
    g.build()

    x = torch.randn(300, 128, device=device)
    halves = x.chunk(2, 1)
    expected = torch.cat([halves[0] + halves[1], halves[0] - halves[1]], 1)
    g.execute(dict(zip((left, right, *outputs[::-1]), halves * 2, strict=True)), None)
    assert torch.equal(x, expected)

    g, a, y = built(lambda g, a: [g.matmul(a, a)], [1, 200, 200])
    x = torch.randint(3, (1, 200, 200), device=device).float()
    expected = x.double() @ x.double()
    g.execute({a: x, y: x}, None)
    assert torch.equal(x.double(), expected)


@pytest.mark.parametrize("in_place_index", [None, 0, 1])
def test_concatenate_writes_every_part(device, in_place_index):
    case = Case(cudnn, device)
    (a, left), (b, right) = case.normal(IMAGE), case.normal(IMAGE)
    case.output(case.graph.concatenate([a, b], 1, in_place_index), torch.cat([left, right], 1))
    for result, expected in case.run():
        assert torch.equal(result.double(), expected)


def test_host_arrays_run_on_the_cpu_in_double():
    g = cudnn.pygraph(io_data_type=TYPES.DOUBLE, compute_data_type=TYPES.DOUBLE)
    x, result = np.array([[1 + 2.0**-40, 3.0]]), np.zeros((1, 2))
    a, k = g.tensor_like(x), g.tensor([1, 1], is_pass_by_value=True)
    y = g.mul(a, k).set_output(True)
    g.build([MODES.A])
    for factor in (2.0, 0.1):
        g.execute({a: x, k: np.array(factor), y: result}, np.empty(0))
        assert not a.get_is_pass_by_value() and (result == x * factor).all()


@pytest.mark.parametrize("is_packed", [False, True])
def test_booleans_are_bytes_or_bits(device, is_packed):
    g = graph_of()
    x, flags = g.tensor([3, 16, 1, 1]), g.tensor([3, 16, 1, 1], data_type=TYPES.BOOLEAN)
    mask = g.cmp_gt(g.scale(x, flags), g.tensor_scalar(0.0, cudnn.scalar_type.COMPILE_TIME_CONST))
    mask.set_output(True).set_data_type(TYPES.BOOLEAN)
    g.build()

    values, given = torch.randn(3, 16).half(), torch.rand(3, 16) < 0.7

    def stored(bools):
        bits = torch.from_numpy(np.packbits(bools.numpy(), 1, bitorder="little"))
        return (bits if is_packed else bools).to(device)

    result = stored(given & False)
    g.execute({x: values.to(device), flags: stored(given), mask: result}, None)
    assert torch.equal(result, stored(given & (values > 0)))


@pytest.mark.parametrize(
    "mode, geometry, expected",
    [
        ("MAXPOOL", (3, 2, 1, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
        ("AVGPOOL_INCLUDE_PADDING", (3, 2, 1, 1), lambda x: F.avg_pool2d(x, 3, 2, 1)),
        ("AVGPOOL_EXCLUDE_PADDING", (3, 1, 1, 1), lambda x: F.avg_pool2d(x, 3, 1, 1, False, False)),
        ("NEAREST", (1, Fraction(1, 2), 0, Fraction(1, 2)), lambda x: F.interpolate(x, 16)),
        (
            "BILINEAR",
            (2, Fraction(1, 2), Fraction(1, 2), 1),
            lambda x: F.interpolate(x, 16, mode="bilinear"),
        ),
    ],
)
def test_resample(device, mode, geometry, expected):
    case, is_max = Case(cudnn, device), mode == "MAXPOOL"
    x, values = case.normal(IMAGE)
    lists = ([number] * 2 for number in geometry)
    y, index = case.graph.resample(x, cudnn.resample_mode[mode], *lists, generate_index=is_max)
    case.output(y, expected(values))
    if is_max:
        case.output(index, F.max_pool2d(values, 3, 2, 1, return_indices=True)[1], torch.int32)
    for pair in case.run():
        assert_close(*pair)


# Plans


def layer(device, **options):
    case = Case(cudnn, device, **options)
    y, expected = convolution(case)
    b, bias = case.normal(CHANNELS)
    case.output(case.graph.bias(y, b), expected + bias)
    return case


def check(case, execute):
    ((tensor, expected),) = case.expected.items()
    case.pack[tensor].fill_(torch.nan)
    execute(case.pack, torch.empty(1 << 22, dtype=torch.uint8, device=case.device))
    assert_close(case.pack[tensor].cpu(), expected)


def test_every_listed_plan_runs_and_filters_keep_the_indices(device):
    case = layer(device)
    g = case.graph
    g.validate()
    g.build_operation_graph()
    assert g.get_execution_plan_count() == 0
    g.create_execution_plans([MODES.A, MODES.FALLBACK])
    count, first = g.get_execution_plan_count(), g.get_plan_name_at_index(0)
    assert cudnn.behavior_note.RUNTIME_COMPILATION in g.get_behavior_notes_for_plan_at_index(0)
    with pytest.raises(RuntimeError, match="not built"):
        g.execute_plan_at_index(case.pack, None, 0)

    g.build_plans(cudnn.build_plan_policy.ALL)
    for index in range(count):
        check(case, lambda *given, index=index: g.execute_plan_at_index(*given, index))
    g.deselect_engines([first])
    g.deselect_workspace_greater_than(0)
    assert g.check_support() is None and g.get_execution_plan_count() == count
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="its name has"):
        g.build_plan_at_index(0)
    g.build_plans()
    assert g.get_workspace_size() == 0

    g.select_numeric_notes([cudnn.numerical_note.FFT])
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="FFT"):
        g.check_support()
    with pytest.raises(RuntimeError, match="no plan 99"):
        g.build_plan_at_index(99)


@pytest.mark.parametrize(
    "bar", [None, "TENSOR_CORE", "DOWN_CONVERT_INPUTS", "FALLBACK", "NVIDIA_TF32_OVERRIDE"]
)
def test_float_runs_in_tf32_on_a_gpu_unless_that_is_barred(device, bar, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0" if bar == "NVIDIA_TF32_OVERRIDE" else "1")
    x = torch.full((1, 512, 512), 1 + 2.0**-14, device=device)
    identity, result = torch.eye(512, device=device)[None], torch.full_like(x, torch.nan)
    g = cudnn.pygraph(io_data_type=FLOAT)
    a, b = g.tensor_like(x), g.tensor_like(identity)
    y = g.matmul(a, b).set_output(True)

    g.create_execution_plans([MODES.FALLBACK if bar == "FALLBACK" else MODES.A])
    g.deselect_numeric_notes([note for note in cudnn.numerical_note if note.name == bar])
    g.execute({a: x, b: identity, y: result}, None)
    is_rounded = device == "cuda" and bar is None
    assert torch.equal(result, x.floor() if is_rounded else x)


def test_engines_and_knobs_by_hand(device):
    case = layer(device)
    g = case.graph
    for engine in range(g.get_engine_count()):
        (knob,) = g.get_knobs_for_engine(engine)
        g.create_execution_plan(engine, {knob.type: knob.max_value})
        assert g.get_engine_and_knobs_at_index(engine) == (engine, {knob.type: knob.max_value})
        with pytest.raises(RuntimeError, match="KERNEL_CFG"):
            g.create_execution_plan(engine, {knob.type: knob.max_value + 1})
    g.build_plans()
    check(case, g.execute)


def test_a_serialized_graph_runs_with_the_same_keys(device):
    case, again, handle = layer(device), cudnn.pygraph(), cudnn.create_handle()
    case.graph.build([MODES.FALLBACK])
    again.deserialize(handle, case.graph.serialize())
    check(case, again.execute)

    structure = cudnn.pygraph()
    structure.deserialize(repr(case.graph))
    structure.build()
    check(case, structure.execute)
    assert structure.key() == case.graph.key()
    with pytest.raises(RuntimeError, match="no graph that fuseplan serialized"):
        again.deserialize(case.graph.serialize()[:-9])
    with pytest.raises(RuntimeError, match="a string has no plan"):
        again.deserialize(repr(case.graph), enforce_precompiled=True)


def test_a_graph_of_format_1_still_runs(device):
    case, g = layer(device), cudnn.pygraph()
    g.deserialize((FIXTURES / "cudnn-graph-1.json").read_bytes())
    check(case, g.execute)


@pytest.mark.parametrize("mode", [MODES.A, MODES.FALLBACK])
def test_a_kernel_cache_serves_a_new_shape(device, mode):
    def build(cache, rows, columns):
        case = Case(cudnn, device, kernel_cache=cache)
        case.output(*product(case, (4, rows, 64), (4, 64, columns)))
        for pair in case.run([mode]):
            assert_close(*pair)
        return case.graph.key()

    first, second = cudnn.create_kernel_cache(), cudnn.create_kernel_cache()
    key = build(first, 8, 128)
    second.deserialize(first.serialize())
    compiles = fp.stats().compiles
    for rows, columns in ((200, 256), (80, 72)):
        assert build(second, rows, columns) == key and fp.stats().compiles == compiles
    with pytest.raises(RuntimeError, match="fresh"):
        second.deserialize(first.serialize())

    text = cudnn.create_device_properties(0).serialize()
    assert cudnn.create_device_properties(text).serialize() == text


def test_shapes_can_be_overridden(device):
    g, a, b, y = built(lambda g, a, b: [g.relu(g.matmul(a, b))], [2, 8, 16], [2, 16, 4])
    arrays = [torch.randint(-3, 4, s, device=device).float() for s in ((3, 50, 24), (3, 24, 9))]
    arrays.append(torch.empty(3, 9, 50, device=device).mT)
    g.execute_plan_at_index(
        dict(zip((a, b, y), arrays, strict=True)),
        None,
        0,
        override_uids=[tensor.get_uid() for tensor in (a, b, y)],
        override_shapes=[x.shape for x in arrays],
        override_strides=[x.stride() for x in arrays],
    )
    assert torch.equal(arrays[2], (arrays[0] @ arrays[1]).relu())
    assert y.get_dim() == [2, 8, 4]


def test_the_handles_stream_and_cuda_graphs(gpu):
    from cuda.bindings import runtime

    g, a, b, y = built(lambda g, a, b: [g.matmul(a, b)], [1, 64, 64], [1, 64, 64], dtype=HALF)
    ones, handle, stream = (
        torch.ones(1, 64, 64).half().cuda(),
        cudnn.create_handle(),
        torch.cuda.Stream(),
    )
    twos, result = ones * 2, ones * 0
    cudnn.set_stream(handle=handle, stream=stream.cuda_stream)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, stream=stream):
        g.execute({a: ones, b: ones, y: result}, None, handle=handle)
    assert (result == 0).all()
    captured.replay()
    assert (result == 64).all()

    def pointers(*arrays):
        return {t.get_uid(): x.data_ptr() for t, x in zip((a, b, y), arrays, strict=True)}

    _, native = runtime.cudaGraphCreate(0)
    g.populate_cuda_graph(handle, pointers(ones, twos, result), 0, int(native))
    _, instance = runtime.cudaGraphInstantiate(native, 0)
    runtime.cudaGraphLaunch(instance, 0)
    assert (result == 128).all()
    g.update_cuda_graph(handle, pointers(twos, twos, result), 0, int(native))
    assert not runtime.cudaGraphExecUpdate(instance, native)[0]
    runtime.cudaGraphLaunch(instance, 0)
    assert (result == 256).all()


def test_with_no_handle_it_follows_the_arrays_stream(gpu):
    g, a, y = built(lambda g, a: [g.neg(a)], [64])
    x, result = torch.ones(64).cuda(), torch.zeros(64).cuda()
    for _ in range(3):
        g.execute({a: x, y: result}, None)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        g.execute({a: x, y: result}, None)
    x += 1
    captured.replay()
    assert (result == -2).all()


# Wrappers


def test_jit_and_graph_cache(device):
    @cudnn.jit(heur_modes=[MODES.A, MODES.FALLBACK])
    @cudnn.graph_cache(key_fn=lambda handle, x: x.shape, maxsize=1)
    def doubling(handle, x):
        with cudnn.graph(handle) as (g, _):
            a = g.tensor_like(x)
            return g, [a, g.add(a, a).set_output(True)]

    handle, x = cudnn.create_handle(), torch.ones(4, 8, dtype=HALF, device=device)
    g, uids = doubling(handle, x)
    assert doubling(handle, x)[0] is g and doubling.__wrapped__(handle, x)[0] is g
    g.execute(dict.fromkeys(uids, x), None, handle=handle)
    assert (x == 2).all()
    doubling(handle, x[:2])
    assert doubling(handle, x)[0] is not g


def test_graph_takes_arrays_and_allocates_results(device):
    x, w = (torch.randn(s, device=device).half() for s in ((2, 8, 6, 6), (16, 8, 3, 3)))
    expected = F.conv2d(x.cpu().double(), w.cpu().double(), padding=1).relu()
    names = {"inputs": ["conv::image", w], "outputs": ["relu.1::OUT_0"]}
    with cudnn.Graph(io_data_type=HALF, intermediate_data_type=FLOAT, **names) as g:
        y = g.relu(g.conv_fprop(image=x, weight=w, name="conv", **SAME)).set_output(True)
        with pytest.raises(ValueError, match="'conv' already"):
            g.relu(y, name="conv")
        with pytest.raises(RuntimeError, match="plans and runs itself"):
            g.build_plans()

    result = g(x, w, handle="auto")
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_close(result.cpu(), expected)
    filled = g({"conv::image": x, "conv::weight": w}, handle=cudnn.create_handle())
    assert torch.equal(filled[y.get_name()], result)
    with pytest.raises(RuntimeError, match="needs a handle"):
        g(x, w)
    with pytest.raises(ValueError, match="must also name"):
        g.set_io_tuples([x], [y])
