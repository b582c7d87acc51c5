"""Writes the tables and charts of docs/performance.md from the files that run.py --json wrote.

python benchmarks/report.py gpu.json gpu-sweep.json cpu.json cpu-sweep.json

Several files may fill one table. A later file's row replaces an earlier one's whole, so that each
ratio comes from one run.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import cases
import matplotlib.pyplot as plt
from run import OURS, ratio

DOCS = Path(__file__).parent.parent / "docs"
TITLES = {"cudnn": "cuDNN", "cupy": "CuPy", "onnx": "ONNX Runtime"}


def table(header, lines):
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def suite_table(rows):
    known = ("floor", *OURS, "cudnn", "eager", "compiled", "cupy", "onnx")
    columns = [name for name in known if any(name in row for row in rows.values())]
    lines = [
        [name, *(f"{row[c] * 1e6:,.1f}" if c in row else "" for c in columns), f"{ratio(row):.2f}×"]
        for name, row in rows.items()
    ]
    return table(["Case", *(TITLES.get(c, c.capitalize()) for c in columns), "Ratio"], lines)


def sweep_table(rows):
    families = defaultdict(dict)
    for name, row in rows.items():
        families[name.split("-")[0]][name] = ratio(row)
    families["**all**"] = {name: ratio(row) for name, row in rows.items()}
    lines = []
    for family, ratios in families.items():
        worst = min(ratios, key=ratios.get)
        figures = (f"{x:.2f}×" for x in (geometric_mean(ratios.values()), ratios[worst]))
        lines.append([family, str(len(ratios)), *figures, worst])
    return table(["Family", "Layers", "Geometric mean", "Lowest", "Its layer"], lines)


def vendors_table(rows):
    parts = {"The suite": [], "The ordinary layers": []}
    for name, row in rows.items():
        parts["The suite" if name in cases.GPU else "The ordinary layers"].append(ratio(row))
    lines = [
        [name, f"{geometric_mean(x):.2f}×", f"{min(x):.2f}×"] for name, x in parts.items() if x
    ]
    return table(["Cases", "Geometric mean", "Lowest"], lines)


def chart(rows, path):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fuseplan", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7, 0.8 + 0.2 * len(rows)), layout="constrained")
    ratios = [ratio(row) for row in rows.values()]
    colors = ["#2a7ab9" if each >= 1 else "#d1603d" for each in ratios]
    axes.bar_label(axes.barh(list(rows), ratios, color=colors), fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="the best peer's time over fuseplan's", ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def sections(paths):
    found = {}
    for path in paths:
        results = json.loads(Path(path).read_text())
        section = f"{results['device']}-{results['sweep'] or 'suite'}"
        section = "vendors" if results.get("vendors") else section
        first = found.setdefault(section, results)
        if first["machine"] != results["machine"]:
            raise SystemExit(f"{path} is from {results['machine']}, not from {first['machine']}.")
        first["rows"] |= results["rows"]
    return found


def main():
    page = DOCS / "performance.md"
    text = page.read_text()
    for section, results in sections(sys.argv[1:]).items():
        parts = [f"{results['machine']}."]
        if section == "vendors":
            parts.append(vendors_table(results["rows"]))
        elif results["sweep"]:
            parts.append(sweep_table(results["rows"]))
        else:
            chart(results["rows"], DOCS / f"{section}.svg")
            parts += [suite_table(results["rows"]), f"![The ratios of the table]({section}.svg)"]
        start, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
        block = "\n\n".join([start, *parts, end])
        text = re.sub(f"{start}.*{end}", block.replace("\\", r"\\"), text, flags=re.DOTALL)
    page.write_text(text)


if __name__ == "__main__":
    main()
