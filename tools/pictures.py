"""Draws the manual's pictures: python -m tools.pictures

The orders and the packed row in them come from the library itself.
"""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import hostglobal as hg
from hostglobal import cli

ROOT = Path(__file__).parents[1]
COLOURS = ["#a6cee3", "#fdbf6f", "#b2df8a", "#cab2d6", "#fb9a99", "#ffff99", "#8dd3c7", "#d9b38c"]
PADDING = "#f0f0f0"


class Canvas:
    """A grid of cells, whose y runs downwards."""

    def __init__(self, left, right, height):
        self.figure = Figure((0.36 * (right - left), 0.36 * (height + 1)))
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(height, -1))
        self.axes.set_axis_off()

    def text(self, x, y, words, align="center"):
        self.axes.text(x, y, words, ha=align, va="center", size=10)

    def cell(self, x, y, words="", colour="white", width=1, height=1):
        self.axes.add_patch(Rectangle((x, y), width, height, fc=colour, ec="#555", lw=0.6))
        self.text(x + width / 2, y + height / 2, words)

    def line(self, y, name, values, colours, width=1):
        self.text(-0.3, y + 0.5, name, "right")
        for x, (value, colour) in enumerate(zip(values, colours)):
            self.cell(x * width, y, value, colour, width)

    def arrow(self, start, stop):
        self.axes.annotate("", stop, start, arrowprops={"arrowstyle": "->", "color": "#555"})


def batches(count, steps, **options):
    mesh = hg.make_mesh({"data": -1})
    with hg.Loader(np.arange(count), mesh=mesh, epochs=None, **options) as loader:
        return np.array([next(loader) for _ in range(steps)])


def lifting():
    canvas = Canvas(-3, 20, 10.5)
    canvas.text(2, 0, "numpy, shape (4, ...)")
    canvas.text(12, 0, "one jax.Array, shape (8, ...)")
    for host in range(2):
        top = 1 + 5 * host
        canvas.text(-0.3, top + 2, f"host {host}", "right")
        canvas.arrow((4.3, top + 2), (9.7, 3.5 + 4 * host))
        for row in range(4):
            canvas.cell(0, top + row, f"row {row}", COLOURS[host], 4)
            canvas.cell(10, 1.5 + 4 * host + row, f"row {4 * host + row}", COLOURS[host], 4)
    canvas.text(7, 5.5, "lift")
    for device in range(4):
        canvas.cell(14.3, 1.5 + 2 * device, f"device {device}\n(host {device // 2})", "white", 4, 2)
    return canvas


def stream():
    canvas, examples = Canvas(-3.5, 24.5, 4.8), batches(10, 6, batch_size=4, shuffle=True).ravel()
    canvas.line(1, "example", examples, [COLOURS[position // 10] for position in range(24)])
    canvas.line(2, "position", range(24), ["white"] * 24)
    canvas.line(3.3, "step", range(6), [PADDING] * 6, 4)
    for epoch, width in enumerate((10, 10, 4)):
        canvas.cell(10 * epoch, -0.3, f"epoch {epoch}", COLOURS[epoch], width)
    return canvas


def lanes():
    steps = batches(32, 8, batch_size=4, shuffle=hg.Blocks(4, size=4))
    canvas, names = Canvas(-5.5, 17, 9), [f"{'ABCDEFGH'[n // 4]}{n % 4}" for n in range(32)]
    canvas.text(8, -0.3, "Eight blocks, A to H, of four examples each")
    for step in range(8):
        canvas.text(2 * step + 1, 1.4, f"step {step}")
    for lane, examples in enumerate(steps.T):
        y = 2 + 1.2 * lane + 0.5 * (lane // 2)
        colours = [COLOURS[n // 4] for n in examples]
        canvas.line(y, f"host {lane // 2}, lane {lane}", [names[n] for n in examples], colours, 2)
    canvas.text(8, 8.1, "Each column is one batch")
    return canvas


def packing():
    words = ["<pad>", "Hi", "?", "Hello", "!", "<end>", "2+2", "=", "4"]
    documents = [
        {"tokens": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 1, 1]},
        {"tokens": [6, 7, 8, 5], "loss_mask": [0, 0, 1, 1]},
    ]
    (row,), canvas = hg.Pack(documents, seq_len=9), Canvas(-4, 18.5, 7)
    colours = [[PADDING, *COLOURS][segment] for segment in row["segment_ids"]]
    names = "inputs", "targets", "segment_ids", "positions", "loss_mask"
    for y, name in enumerate(names, start=1):
        shown = [words[x] if name in ("inputs", "targets") else int(x) for x in row[name]]
        canvas.line(y, name, shown, colours, 2)
    for x, title in ((4, "Hi ? Hello ! <end>"), (11, "2+2 = 4 <end>"), (16, "padding")):
        canvas.text(x, 0.3, title)
    return canvas


def buckets():
    lengths, canvas = [2, 7, 3, 1, 4, 2, 8, 2, 3, 1, 2, 4, 1, 2], Canvas(-1, 26, 11)

    def rows(x, y, some, width):
        for number, length in enumerate(some):
            top, colour = y + 0.6 * number, COLOURS[np.searchsorted([2, 4, 8], length)]
            canvas.cell(x, top, "", PADDING, width, 0.6)
            canvas.cell(x, top, "", colour, length, 0.6)

    canvas.text(4, 0, "Padded to the longest")
    canvas.text(18.5, 0, "In length buckets, at most 16 places a batch")
    rows(0, 1, lengths, 8)
    for x, least, width in ((11, 0, 2), (13.5, 2, 4), (18, 4, 8)):
        some = [length for length in lengths if least < length <= width]
        rows(x - 0.5, 1, some, width)
        canvas.text(x - 0.5 + width / 2, 1.6 + 0.6 * len(some), f"{len(some)} × {width}")
    canvas.text(12.5, 10.3, "Grey is padding")
    return canvas


def main():
    matplotlib.rcParams["svg.hashsalt"] = "fixed"  # so that the same picture is the same file
    folder = ROOT / "docs/pictures"
    for draw in (lifting, stream, lanes, packing, buckets):
        draw().figure.savefig(folder / f"{draw.__name__}.svg", metadata={"Date": None})
    options = ["--hosts", "4", "--devices", "2", "--set", "mesh={seq: 2, data: -1}"]
    options += ["--leaf", "tokens=int32[2048]", "--plot", str(folder / "plan.png")]
    cli.main(["explain", str(ROOT / "configs/tokens.yaml"), *options])


if __name__ == "__main__":
    main()
