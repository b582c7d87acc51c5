"""Runs every engine on ragged shapes, where a stray access ends the process. It needs no PyTorch.

On the CPU, each array lies against a guard page, first at one end and then at the other. On a GPU
each has an allocation of its own, for compute-sanitizer to watch.
"""

import ctypes
import math
import mmap
import re
import sys

import numpy as np

import fuseplan as fp
from fuseplan.engines.contract import engines_for
from fuseplan.planning import trials
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.devices import Device

LAST, FIRST = "channels_last", "row_major"


def layer(**geometry):
    return lambda x, w, b: fp.relu(fp.conv(x, w, **geometry) + b)


def normed(x, w):
    return fp.batch_norm(fp.conv(x, w, padding=w.shape[-1] // 2))


def pools(x):
    y, indices = fp.max_pool(x, 3, 2, 1, ceil_mode=True, return_indices=True)
    back = fp.max_pool_backward(y, indices, x.shape, 3, 2, 1, ceil_mode=True)
    return back + fp.avg_pool_backward(fp.avg_pool(x, 2), x.shape, 2)


def attending(q, k, v, bias):
    options = {
        "causal": "bottom_right",
        "bias": bias,
        "mask_mod": lambda b, h, i, j: i % 7 != j % 5,
    }
    options["kv_lengths"] = fp.arange(2) * 37 + (k.shape[2] - 37)
    y, lse = fp.attention(q, k, v, return_lse=True, **options)
    dq, dk, dv = fp.attention_backward(y, q, k, v, y, lse, **options)
    return fp.concatenate([x.reshape(-1, q.shape[3]) for x in (dq, dk, dv)])


def experts(x, w, scales):
    ends, stored = fp.arange(3) * 9 - 2, fp.pack(w, "int4")  # below 0, and past the rows
    wide = fp.dequantize(fp.unpack(stored, "int4"), scales, (1, 22), dtype=x.dtype)
    y = fp.grouped_matmul(x, wide.mT, ends) + fp.grouped_matmul(x[:, :37], w, ends)[:, :37]
    return fp.grouped_matmul_wgrad(x, y, ends)


def routed(x, w):
    y = fp.grouped_matmul(x[fp.arange(141) * 7 % x.shape[0]], w.mT, fp.arange(3) * 77 - 2)
    return fp.relu(y[:, :40]) * y[:, 40:]


def narrow(x, w, scales):
    codes = fp.unpack(fp.pack(w, "int4"), "int4")
    return x @ fp.dequantize(codes, scales, (1, 32), dtype=x.dtype).T


def in_fp8(a, b):
    a, b = (fp.dequantize(*fp.quantize(x, "float8_e4m3fn", (1, 128)), (1, 128)) for x in (a, b))
    return abs(a @ b.T).max()


# A function, the layout of its arrays, and their shapes.
CASES = [
    (lambda a, b, c: fp.gelu(a @ b + c), FIRST, [(131, 77), (77, 67), (67,)]),
    (lambda a, b, z: a @ b.T + z, FIRST, [(3, 70, 1096), (72, 1096), (3, 70, 72)]),
    (lambda a, b: a.T @ b, FIRST, [(37, 5), (37, 1)]),
    (layer(padding=1), LAST, [(2, 24, 11, 13), (40, 24, 3, 3), (1, 40, 1, 1)]),
    (layer(padding=1), FIRST, [(2, 19, 11, 13), (21, 19, 3, 3), (21, 1, 1)]),
    (layer(padding=2, stride=2), LAST, [(2, 3, 37, 35), (24, 3, 5, 5), (24, 1, 1)]),
    (layer(padding=1, groups=12), LAST, [(2, 48, 7, 9), (48, 4, 3, 3), (48, 1, 1)]),
    (layer(padding=1, groups=21), LAST, [(2, 21, 7, 9), (21, 1, 3, 3), (21, 1, 1)]),
    (layer(padding=1, groups=24), LAST, [(2, 24, 7, 9), (24, 1, 3, 3), (24, 1, 1)]),
    (
        lambda x, dy: fp.conv_wgrad(x, dy, (24, 1, 3, 3), groups=24),
        LAST,
        [(3, 24, 13, 11), (3, 24, 11, 9)],
    ),
    (
        lambda dy, w: fp.conv_dgrad(dy, w, (2, 24, 13, 11), 2, 1),
        LAST,
        [(2, 8, 7, 6), (8, 24, 3, 3)],
    ),
    (lambda x, dy: fp.conv_wgrad(x, dy, (8, 24, 3, 3)), LAST, [(3, 24, 13, 21), (3, 8, 11, 19)]),
    (normed, LAST, [(3, 24, 29, 31), (40, 24, 3, 3)]),
    (normed, LAST, [(3, 3, 37, 31), (24, 3, 3, 3)]),
    (pools, LAST, [(2, 12, 11, 9)]),
    (pools, FIRST, [(2, 3, 11, 21)]),
    (lambda x: fp.softmax(x) + fp.layer_norm(x), FIRST, [(9, 1027)]),
    (lambda x: x.sum(0) + fp.argmax(x, 0), FIRST, [(2051, 37)]),
    (lambda x: x.sum(), FIRST, [(70001,)]),
    (lambda a, b: a.T * b, FIRST, [(67, 45), (45, 67)]),
    (experts, FIRST, [(13, 66), (3, 37, 66), (3, 37, 3)]),
    (routed, FIRST, [(29, 72), (3, 80, 72)]),
    (narrow, FIRST, [(5, 288), (75, 288), (75, 9)]),
    (in_fp8, FIRST, [(37, 256), (45, 256)]),
    (attending, FIRST, [(2, 4, 131, 40), (2, 2, 277, 40), (2, 2, 277, 40), (131, 277)]),
    (attending, FIRST, [(2, 4, 1, 24), (2, 1, 531, 24), (2, 1, 531, 24), (531,)]),
]


def guarded(array, at_end):
    """A copy that touches a page which cannot be read."""
    room = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (room - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    copy[...] = array
    return copy


def graph_of(function, layout, shapes, dtype, at_end):
    """An array at the end of a page is only as aligned as its size."""

    def memory(shape):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return {"layout": layout, "alignment": math.gcd(16, size * at_end)}

    graph = fp.Graph()
    y = function(*(graph.input(f"x{i}", s, dtype, **memory(s)) for i, s in enumerate(shapes)))
    graph.output("y", y, dtype, **memory(y.shape))
    return graph


def one_of_each_kind(graph, device):
    found = {}
    vendors = ["cudnn", "cublaslt"]  # their kernels are not ours to check
    for candidate in graph.candidates(device, allow=["winograd", "tf32"], exclude_engines=vendors):
        kernels = candidate.name.split(" + ")
        main = (name for name in kernels if re.search("attention|narrow|wgmma", name))
        words = next(main, kernels[0]).split("_")
        traits = [word for word in words if word in ("statistics=1", "cluster=2", "pong=0")]
        found.setdefault((words[0], candidate.workspace_size > 0, *traits), candidate)
    return found.values()


def run(graph, candidate, place):
    plan, ports = candidate.build(), graph.inputs | graph.outputs
    values = {
        name: trials.laid_out(
            trials.random_values(p.shape, p.dtype, 1), p.shape, p.strides, p.dtype
        )
        for name, p in ports.items()
    }
    arrays = {name: place(array) for name, array in values.items()}
    plan.execute(arrays, place(np.zeros(-(-plan.workspace_size // 16) * 16, np.uint8)))
    assert np.isfinite(adapters.to_numpy("y", arrays["y"])).all(), candidate.name
    return {kernel.engine for kernel in plan.kernels}


def main(device, dtype, only=None):
    """Prints the engines that did not run. `only` names a case's function."""
    engines = {engine.name for engine in engines_for(device)}
    for at_end in (True, False) if device == "cpu" else (False,):

        def place(array, at_end=at_end):
            return (
                guarded(array, at_end)
                if device == "cpu"
                else adapters.from_numpy(array, Device(device))
            )

        for case in (case for case in CASES if only in (None, case[0].__name__)):
            graph = graph_of(*case, dtype, at_end)
            for candidate in one_of_each_kind(graph, device):
                engines -= run(graph, candidate, place)
    print("not run:", *sorted(engines))


if __name__ == "__main__":
    main(*sys.argv[1:])
