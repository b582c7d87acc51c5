"""The peers on the GPU. Each gets its best setting, and returns its time for a case."""

import functools
import time

import torch
from timing import gpu_seconds, is_right

PEER_ROUNDINGS = 8  # a peer may store intermediates in 16 bits
CUDNN_SECONDS = 60  # to spend on one case's plans


def eager(case, sets, outputs, expected, function=None):
    function = function or case.eager
    torch.backends.cuda.matmul.allow_tf32 = "tf32" in case.allow
    try:
        if not is_right(function(**sets[0]), expected, PEER_ROUNDINGS * (8 if case.allow else 1)):
            raise RuntimeError("its result is wrong")
        return gpu_seconds([functools.partial(function, **inputs) for inputs in sets])
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def compiled(case, sets, outputs, expected):
    torch._dynamo.reset()
    function = torch.compile(case.eager, mode="max-autotune-no-cudagraphs", dynamic=False)
    return eager(case, sets, outputs, expected, function)


@functools.cache
def cudnn_handle():
    import cudnn

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    return handle


def cudnn_views(inputs, y):
    """The arrays in the ranks that cuDNN wants."""
    if y.ndim == 2:
        return {
            "x": inputs["x"][None],
            "w": inputs["w"].T[None],
            "b": inputs["b"][None, None],
            "y": y[None],
        }
    bias = {"b": inputs["b"].view(1, 1, 1, -1).permute(0, 3, 1, 2)} if "b" in inputs else {}
    return inputs | bias | {"y": y}


def cudnn_graph(options, arrays):
    """The case's graph, taken as far as check_support, and its tensors by name."""
    import cudnn

    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.HALF,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=cudnn_handle(),
    )
    tensors = {name: graph.tensor_like(array) for name, array in arrays.items() if name != "y"}
    if "stride" in options:
        geometry = {key: [options[key]] * 2 for key in ("padding", "stride")}
        y = graph.conv_fprop(tensors["x"], tensors["w"], dilation=[1, 1], **geometry)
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


def cudnn_best(case, sets, outputs, expected):
    """The fastest of all its plans that give the right result."""
    import cudnn

    if case.cudnn is None:
        return None
    views = [cudnn_views(inputs, y) for inputs, y in zip(sets, outputs, strict=True)]
    graph, tensors = cudnn_graph(case.cudnn, views[0])
    packs = [{tensors[name]: array for name, array in each.items()} for each in views]
    times, deadline = [], time.monotonic() + CUDNN_SECONDS
    for index in range(graph.get_execution_plan_count()):
        if time.monotonic() > deadline:
            raise RuntimeError(f"only {index} of its plans were tried in {CUDNN_SECONDS} s")
        try:
            graph.build_plan_at_index(index)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
            continue  # it lists plans that it cannot build
        size = max(1, graph.get_workspace_size_plan_at_index(index))
        workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
        calls = [
            functools.partial(
                graph.execute_plan_at_index, pack, workspace, index, handle=cudnn_handle()
            )
            for pack in packs
        ]
        outputs[0].fill_(torch.nan)
        calls[0]()
        if is_right(outputs[0], expected, PEER_ROUNDINGS):
            times.append(gpu_seconds(calls))
    return min(times)


PEERS = {"cudnn": cudnn_best, "eager": eager, "compiled": compiled}
