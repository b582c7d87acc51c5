"""Shows which generated kernels differ between two commits. It needs no GPU.

python tools/diff_kernels.py BEFORE [AFTER] [--compiled] [--only PATTERN]

Without AFTER, the working tree is compared. Each side plans the benchmarks' cases and some models,
for an H100 and for this CPU, with its own copy of this script. The exit status is 1 if they differ.
"""

import argparse
import hashlib
import io
import itertools
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
GPU = "sm_90"


def models():
    """By name: a model of two layers, its input, and whether it trains."""
    import torch
    import transformers as hf

    two, tokens = {"num_hidden_layers": 2}, torch.zeros(4, 512, dtype=torch.long)
    pictures = torch.zeros(16, 3, 224, 224).to(torch.bfloat16, memory_format=torch.channels_last)
    speech = torch.zeros(2, 80, 3000, dtype=torch.bfloat16)
    llama = hf.LlamaConfig(hidden_size=1024, intermediate_size=4096, use_cache=False, **two)
    gpt2 = hf.GPT2Config(n_layer=2, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    stages = {"depths": [1, 1, 1, 1]}
    return {
        "resnet": (lambda: hf.ResNetModel(hf.ResNetConfig(**stages)), pictures, False),
        "resnet-train": (lambda: hf.ResNetModel(hf.ResNetConfig(**stages)), pictures, True),
        "mobilenet": (lambda: hf.MobileNetV2Model(hf.MobileNetV2Config()), pictures, False),
        "convnext": (lambda: hf.ConvNextModel(hf.ConvNextConfig(**stages)), pictures, False),
        "convnext-train": (lambda: hf.ConvNextModel(hf.ConvNextConfig(**stages)), pictures, True),
        "vit": (lambda: hf.ViTModel(hf.ViTConfig(**two)), pictures, False),
        "swin": (lambda: hf.SwinModel(hf.SwinConfig(depths=[2, 1, 1, 1])), pictures, False),
        "whisper": (
            lambda: hf.WhisperModel(hf.WhisperConfig(encoder_layers=2)).encoder,
            speech,
            False,
        ),
        "llama": (lambda: hf.LlamaModel(llama), tokens, False),
        "gpt2-train": (lambda: hf.GPT2Model(gpt2), tokens, True),
    }


def graphs_of_model(make, x, trains):
    """Those that the backend builds, as the model runs on the CPU."""
    import torch

    import fuseplan as fp

    torch.compiler.reset()
    model = make().to(torch.bfloat16).train(trains)
    compiled = torch.compile(model, backend="fuseplan", dynamic=False, options={"freeze": True})
    spy = mock.patch.object(fp.Graph, "build", autospec=True, side_effect=fp.Graph.build)
    with spy as build, torch.set_grad_enabled(trains):
        y = compiled(x)[0]
        if trains:
            y.backward(torch.zeros_like(y))
    return [call.args[0] for call in build.call_args_list]


def each_case(pattern):
    """Its name, its graphs, the device and the filters."""
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import cases
    import layers
    import sweep

    import fuseplan as fp

    suites = {GPU: cases.GPU | sweep.cases("cuda"), "cpu": cases.CPU | sweep.cases("cpu")}
    suites[GPU] |= layers.cases("layers", "cuda")
    for device, suite in suites.items():
        for name, case in suite.items():
            if re.search(pattern, f"{device}/{name}"):
                graph = fp.Graph()
                tensors = {
                    key: graph.input(key, x.shape, x.dtype, strides=x.stride())
                    for key, x in case.inputs("meta").items()
                }
                graph.output("y", case.ours(**tensors))
                yield f"{device}/{name}", [graph], device, {"allow": case.allow}
    for name, model in models().items():
        if devices := [each for each in suites if re.search(pattern, f"{each}/{name}-model")]:
            graphs = graphs_of_model(*model)
            yield from ((f"{device}/{name}-model", graphs, device, {}) for device in devices)


def write_listing(folder, pattern, is_compiled):
    """A file for each case, with a line for each launch. Sources have files of their own."""
    from fuseplan.runtime import binaries, devices

    for name, graphs, device, filters in each_case(pattern):
        lines, numbers = [], itertools.count()
        for graph in graphs:
            best = graph.candidates(device, **filters)[0]
            for kernel in best._planner.kernels(best._chosen):
                lines.append(
                    f"{kernel.engine} {[*kernel.knobs.values()]}: {', '.join(kernel.nodes)}"
                )
                for step in kernel.steps:
                    words = [word for word in step.arguments if type(word) is int]
                    lines.append(f"  {step!r}, arguments {fingerprint(repr(words).encode())}")
                    if is_compiled:
                        code = binaries.binary(step.source, devices.resolve(device)[0])
                        lines[-1] += f", binary {fingerprint(code)}"
                    else:
                        write(folder / f"{name}/{next(numbers)}.src", step.source)
        write(folder / f"{name}.txt", "\n".join(lines) + "\n")


def fingerprint(data):
    return hashlib.sha256(data).hexdigest()[:8]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def checkout(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("before")
    parser.add_argument("after", nargs="?")
    parser.add_argument("--compiled", action="store_true", help="compare binaries, not sources")
    parser.add_argument("--only", default="", help="a pattern for names such as sm_90/vit-model")
    parser.add_argument("--list", action="store_true", help="only write a listing, into BEFORE")
    options = parser.parse_args()
    if options.list:
        return write_listing(Path(options.before), options.only, options.compiled)

    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--list", "--only", options.only, *["--compiled"] * options.compiled]
        for side, commit in (("before", options.before), ("after", options.after)):
            root = checkout(commit, Path(scratch, f"{side}-tree")) if commit else ROOT
            command = [sys.executable, root / "tools/diff_kernels.py", Path(scratch, side), *flags]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": str(root / "src")}, check=True)
        diff = ["git", "--no-pager", "diff", "--no-index", "--patch-with-stat", "before", "after"]
        return subprocess.run(diff, cwd=scratch).returncode


if __name__ == "__main__":
    sys.exit(main())
