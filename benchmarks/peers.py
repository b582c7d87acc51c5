"""The peers, each at its best setting.

A GPU peer first prepares, which may take seconds and runs no kernel. It returns the function that
times it, or None if it has no form of the case.
"""

import functools
import importlib
import io
import warnings

import torch
from timing import gpu_seconds, is_right

PEER_ROUNDINGS = 8  # a peer may store intermediates in 16 bits
FINALISTS = 3  # of cuDNN's plans, after one quick timing of each


def _time_function(function, case, sets, expected):
    torch.backends.cuda.matmul.allow_tf32 = "tf32" in case.allow
    try:
        result = torch.as_tensor(function(**sets[0]), device="cuda")
        if not is_right(result, expected, PEER_ROUNDINGS * (8 if case.allow else 1)):
            print("  a peer's result is wrong, though its time is still quoted")
        return gpu_seconds([functools.partial(function, **inputs) for inputs in sets])
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def eager(case, sets, outputs):
    return functools.partial(_time_function, case.eager, case, sets)


def bare(case, sets, outputs):
    """The vendor's contraction, with none of the work that we fuse into it."""
    if case.bare is None:
        return None
    return lambda expected: gpu_seconds([functools.partial(case.bare, **each) for each in sets])


def compiled(case, sets, outputs):
    def measure(expected):  # it tunes as it compiles, so that must wait for a quiet GPU too
        torch._dynamo.reset()
        function = torch.compile(case.eager, mode="max-autotune-no-cudagraphs", dynamic=False)
        return _time_function(function, case, sets, expected)

    return measure


def cupy_sum(case, sets, outputs):
    if not case.cupy:
        return None
    import cupy

    def measure(expected):
        arrays = [{name: cupy.from_dlpack(x) for name, x in inputs.items()} for inputs in sets]
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            return _time_function(case.eager, case, arrays, expected)

    return measure


@functools.cache
def cudnn_handle(package="cudnn"):
    cudnn = importlib.import_module(package)
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    return handle


def cudnn_views(options, inputs, y):
    """The arrays in the ranks that cuDNN wants."""
    if y.ndim == 2:
        w = inputs["w"] if options["row_major"] else inputs["w"].T
        return {name: x[(None,) * (3 - x.ndim)] for name, x in (inputs | {"w": w, "y": y}).items()}
    ones = [1] * (y.ndim - 1)
    bias = {"b": inputs["b"].view(*ones, -1).movedim(-1, 1)} if "b" in inputs else {}
    return inputs | bias | {"y": y}


def cudnn_graph(options, arrays, package="cudnn", **settings):
    """The case's graph, taken as far as check_support, and its tensors by name."""
    cudnn = importlib.import_module(package)
    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.HALF if arrays["y"].dtype is torch.float16 else types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=cudnn_handle(package),
        **settings,
    )
    tensors = {name: graph.tensor_like(array) for name, array in arrays.items() if name != "y"}
    if "stride" in options:
        rank = arrays["y"].ndim - 2
        geometry = {key: [options[key]] * rank for key in ("padding", "stride")}
        y = graph.conv_fprop(tensors["x"], tensors["w"], dilation=[1] * rank, **geometry)
    else:
        y = graph.matmul(tensors["x"], tensors["w"])
    if "z" in tensors:
        y = graph.add(y, tensors["z"])
    if activation := options["activation"]:
        limits = {"lower_clip": 0.0, "upper_clip": 6.0} if activation == "relu6" else {}
        method = getattr(graph, {"relu6": "relu", "silu": "swish"}.get(activation, activation))
        y = method(graph.bias(y, tensors["b"]), **limits)
    y.set_output(True).set_dim(list(arrays["y"].shape)).set_stride(list(arrays["y"].stride()))
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    return graph, tensors | {"y": y}


def cudnn_best(case, sets, outputs):
    """The fastest of all its plans that give the right result."""
    if case.cudnn is None:
        return None
    import cudnn

    views = [cudnn_views(case.cudnn, inputs, y) for inputs, y in zip(sets, outputs, strict=True)]
    try:
        graph, tensors = cudnn_graph(case.cudnn, views[0])
    except cudnn.cudnnGraphNotSupportedError:
        return None
    packs = [{tensors[name]: array for name, array in each.items()} for each in views]
    built = []
    for index in range(graph.get_execution_plan_count()):
        try:
            graph.build_plan_at_index(index)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
            continue  # it lists plans that it cannot build
        built.append(index)

    def seconds(index, expected, **effort):
        size = max(1, graph.get_workspace_size_plan_at_index(index))
        workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
        execute = functools.partial(graph.execute_plan_at_index, handle=cudnn_handle())
        calls = [functools.partial(execute, pack, workspace, index) for pack in packs]
        outputs[0].fill_(torch.nan)
        calls[0]()
        if not is_right(outputs[0], expected, PEER_ROUNDINGS):
            return torch.inf
        return gpu_seconds(calls, **effort)

    def measure(expected):
        hopeful = sorted(built, key=lambda index: seconds(index, expected, replays=1, rest=0))
        return min(seconds(index, expected) for index in hopeful[:FINALISTS])

    return measure if built else None


def cpu_eager(case, inputs):
    return functools.partial(case.eager, **inputs)


def cpu_compiled(case, inputs):
    torch._dynamo.reset()
    return functools.partial(
        torch.compile(case.eager, mode="max-autotune", dynamic=False), **inputs
    )


def cpu_onnx(case, inputs):
    """ONNX Runtime takes NCHW alone, and gets the weights as constants, which it packs once."""

    class Layer(torch.nn.Module):
        def forward(self, x):
            return case.eager(**inputs | {"x": x})

    return onnx_call(Layer(), inputs["x"].contiguous())


def onnx_call(module, x):
    import onnxruntime

    model = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.onnx.export(
                module, (x,), model, input_names=["x"], opset_version=20, dynamo=False
            )
        except torch.onnx.errors.UnsupportedOperatorError:
            return None
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # as its turn ends
    session, feed = onnxruntime.InferenceSession(model.getvalue(), settings), {"x": x.numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


GPU = {"cudnn": cudnn_best, "eager": eager, "bare": bare, "compiled": compiled, "cupy": cupy_sum}
CPU = {"eager": cpu_eager, "compiled": cpu_compiled, "onnx": cpu_onnx}
