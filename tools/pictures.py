"""Draws the manual's pictures: python -m tools.pictures

Each is a function that fills a `Canvas`, and its file in docs/pictures has that function's name.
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
        """A row of cells from x = 0, with its name to the left."""
        self.text(-0.3, y + 0.5, name, "right")
        for x, (value, colour) in enumerate(zip(values, colours)):
            self.cell(x * width, y, value, colour, width)

    def arrow(self, start, stop):
        self.axes.annotate("", stop, start, arrowprops={"arrowstyle": "->", "color": "#555"})


def batches(count, steps, **options):
    """The first batches of a loader of the numbers below `count`, with the shape (steps, rows)."""
    mesh = hg.make_mesh({"data": -1})
    with hg.Loader(np.arange(count), mesh=mesh, epochs=None, **options) as loader:
        return np.array([next(loader) for _ in range(steps)])


def lifting():
    """Two hosts' rows become one global array, on four devices."""
    canvas = Canvas(left=-3, right=20, height=10.5)
    canvas.text(2, 0, "numpy, shape (4, ...)")
    canvas.text(12, 0, "one jax.Array, shape (8, ...)")
    for host in range(2):
        top = 1 + 5 * host
        canvas.text(-0.3, top + 2, f"host {host}", "right")
        canvas.arrow((4.3, top + 2), (9.7, 3.5 + 4 * host))
        for row in range(4):
            global_row = 4 * host + row
            canvas.cell(0, top + row, f"row {row}", COLOURS[host], width=4)
            canvas.cell(10, 1.5 + global_row, f"row {global_row}", COLOURS[host], width=4)
    canvas.text(7, 5.5, "lift")
    for device in range(4):
        label = f"device {device}\n(host {device // 2})"
        canvas.cell(14.3, 1.5 + 2 * device, label, width=4, height=2)
    return canvas


def stream():
    """Ten examples are shuffled anew in each epoch, and steps run on across the epochs' ends."""
    examples = batches(count=10, steps=6, batch_size=4, shuffle=True).ravel()
    canvas = Canvas(left=-3.5, right=24.5, height=4.8)
    canvas.line(1, "example", examples, [COLOURS[position // 10] for position in range(24)])
    canvas.line(2, "position", range(24), ["white"] * 24)
    canvas.line(3.3, "step", range(6), [PADDING] * 6, width=4)
    for epoch, width in enumerate((10, 10, 4)):
        canvas.cell(10 * epoch, -0.3, f"epoch {epoch}", COLOURS[epoch], width)
    return canvas


def lanes():
    """A shuffle by blocks: each lane goes through one block at a time."""
    steps = batches(count=32, steps=8, batch_size=4, shuffle=hg.Blocks(4, size=4))
    canvas = Canvas(left=-5.5, right=17, height=9)
    canvas.text(8, -0.3, "Eight blocks, A to H, of four examples each")
    for step in range(8):
        canvas.text(2 * step + 1, 1.4, f"step {step}")
    for lane, examples in enumerate(steps.T):
        host = lane // 2
        blocks, numbers = np.divmod(examples, 4)
        names = [f"{'ABCDEFGH'[block]}{number}" for block, number in zip(blocks, numbers)]
        colours = [COLOURS[block] for block in blocks]
        y = 2 + 1.2 * lane + 0.5 * host
        canvas.line(y, f"host {host}, lane {lane}", names, colours, width=2)
    canvas.text(8, 8.1, "Each column is one batch")
    return canvas


def packing():
    """Two short conversations in one packed row."""
    words = ["<pad>", "Hi", "?", "Hello", "!", "<end>", "2+2", "=", "4"]
    documents = [
        {"tokens": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 1, 1]},
        {"tokens": [6, 7, 8, 5], "loss_mask": [0, 0, 1, 1]},
    ]
    (row,) = hg.Pack(documents, seq_len=9)

    canvas = Canvas(left=-4, right=18.5, height=7)
    segment_colours = [PADDING, *COLOURS]  # segment 0 is padding
    colours = [segment_colours[segment] for segment in row["segment_ids"]]
    names = ["inputs", "targets", "segment_ids", "positions", "loss_mask"]
    for y, name in enumerate(names, start=1):
        if name in ("inputs", "targets"):
            shown = [words[token] for token in row[name]]
        else:
            shown = [int(value) for value in row[name]]
        canvas.line(y, name, shown, colours, width=2)
    canvas.text(4, 0.3, "Hi ? Hello ! <end>")
    canvas.text(11, 0.3, "2+2 = 4 <end>")
    canvas.text(16, 0.3, "padding")
    return canvas


def buckets():
    """The same examples in one batch, and in three buckets with far less padding."""
    all_lengths = [2, 7, 3, 1, 4, 2, 8, 2, 3, 1, 2, 4, 1, 2]
    widths = [2, 4, 8]
    canvas = Canvas(left=-1, right=26, height=11)

    def bucket_of(length):
        return np.searchsorted(widths, length)

    def draw_batch(x, lengths, width):
        for row, length in enumerate(lengths):
            y = 1 + 0.6 * row
            canvas.cell(x, y, colour=PADDING, width=width, height=0.6)
            canvas.cell(x, y, colour=COLOURS[bucket_of(length)], width=length, height=0.6)

    canvas.text(4, 0, "Padded to the longest")
    canvas.text(18.5, 0, "In length buckets, at most 16 places a batch")
    draw_batch(0, all_lengths, width=8)
    for bucket, x in enumerate([10.5, 13, 17.5]):
        width = widths[bucket]
        lengths = [length for length in all_lengths if bucket_of(length) == bucket]
        draw_batch(x, lengths, width)
        canvas.text(x + width / 2, 1.6 + 0.6 * len(lengths), f"{len(lengths)} × {width}")
    canvas.text(12.5, 10.3, "Grey is padding")
    return canvas


def main():
    # With no random ids and no date, the same picture is always the same file.
    matplotlib.rcParams["svg.hashsalt"] = "fixed"
    folder = ROOT / "docs/pictures"
    for draw in (lifting, stream, lanes, packing, buckets):
        canvas = draw()
        canvas.figure.savefig(folder / f"{draw.__name__}.svg", metadata={"Date": None})

    options = ["--hosts", "4", "--devices", "2", "--set", "mesh={seq: 2, data: -1}"]
    options += ["--leaf", "tokens=int32[2048]", "--plot", str(folder / "plan.png")]
    cli.main(["explain", str(ROOT / "configs/tokens.yaml"), *options])


if __name__ == "__main__":
    main()
