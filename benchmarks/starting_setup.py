"""What starting.py needs before it can time anything: a corpus, and the peers' environments.

The environments are built on first use, beside the project's own, and kept. The peers need other
versions of `tokenizers` than each other, and so cannot share one.
"""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.preparing import write
from benchmarks.starting_runs import EOS, LEAVES, LENGTH, ROWS
from benchmarks.text import TOKENIZER, python_source, web_lengths

ROOT = Path(__file__).parent.parent

ZEPHON = ROOT / ".venv-zephon"
LITDATA = ROOT / ".venv-litdata"
# Each of these has only `tokenizers`, and goes before an environment on the path.
NEW_TOKENIZERS = ZEPHON / "tokenizers-1"
OLD_TOKENIZERS = ZEPHON / "tokenizers-0"

# The arguments of each `pip install`, in turn.
INSTALLS = {
    ZEPHON: [
        ["zephon[parquet]==0.2.0", "transformers==5.27.*", "tokenizers==0.23.3"],
        ["--no-deps", "--upgrade", "--target", NEW_TOKENIZERS, "tokenizers==1.0.1"],
        ["--no-deps", "--upgrade", "--target", OLD_TOKENIZERS, "tokenizers==0.23.3"],
    ],
    # This is litdata with its extras for Parquet, but without torchvision, which it imports only
    # for images and video. That may bring in a torch for CUDA, which is slower to import.
    LITDATA: [
        ["torch==2.13.0", "lightning-utilities", "numpy", "boto3", "requests", "tifffile"],
        ["obstore", "polars", "pyarrow", "tqdm", "orjson", "tokenizers==1.0.1"],
        ["fastokens==0.3.5", "tuetoken==0.1.3"],
        ["--no-deps", "litdata==0.2.78"],
    ],
}


def install_peers():
    for environment, installs in INSTALLS.items():
        done = environment / ".installed"
        if done.exists() and done.read_text() == repr(installs):
            continue
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        for arguments in installs:
            subprocess.run([environment / "bin/pip", "install", "--quiet", *arguments], check=True)
        done.write_text(repr(installs))


class Corpus:
    """Python source, cut into documents as long as web pages, and the tokenizer for it.

    Files are dealt from the shuffled documents. Only when all are used are they shuffled again, so
    the few files that one run reads have few documents in common.
    """

    def __init__(self, folder, characters):
        import huggingface_hub
        import tokenizers

        self._folder = folder
        for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
            path = huggingface_hub.hf_hub_download(TOKENIZER, name, local_dir=folder / "tokenizer")
        self.tokenizer_path = path
        tokenizer = tokenizers.Tokenizer.from_file(path)
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

        # The loaders differ in what they make of a special token's text.
        text = "".join(python_source(characters)).replace("<|endoftext|>", "")
        self.characters = len(text)
        edges = np.cumsum(4 * web_lengths(len(text) // 1000))
        edges = edges[edges < len(text)].tolist()
        self._documents = [text[start:stop] for start, stop in itertools.pairwise(edges)]
        self._known = set(self._documents)
        self._dealt = self._deal()

    def _deal(self):
        rng = np.random.default_rng(0)
        while True:
            for number in rng.permutation(len(self._documents)):
                yield self._documents[number]

    def write_files(self, count, characters):
        """Writes Parquet files of about so many characters each, and returns their paths."""
        paths = [self._folder / f"{characters}-{number}.parquet" for number in range(count)]
        for path in paths:
            texts = []
            total = 0
            while total < characters:
                texts.append(next(self._dealt))
                total += len(texts[-1])
            write(path, texts)
        os.sync()
        return paths

    def check(self, leaves):
        """Checks that two batches are full of the tokens of whole documents, one after another."""
        assert all(leaf.shape == (2, ROWS, LENGTH) for leaf in leaves.values())
        rows = zip(*(leaves[name].reshape(-1, LENGTH) for name in LEAVES))
        checked = 0
        for inputs, targets, positions in rows:
            assert np.all((inputs[1:] == targets[:-1]) | (targets[:-1] == EOS))
            for previous_end, end in itertools.pairwise(np.flatnonzero(targets == EOS)):
                # The peers have an end token among the inputs too, and we do not.
                start = previous_end + 1
                if inputs[start] == EOS:
                    start += 1
                assert positions[start] == 0

                tokens = inputs[start : end + 1].tolist()
                text = self._tokenizer.decode(tokens)
                assert text in self._known
                assert list(self._tokenizer.encode(text).ids) == tokens
                checked += 1
        assert checked >= ROWS // 4


def multiplied(paths, times):
    """The files, and so many copies that there are `times` as many. Links would be refused."""
    copies = [
        shutil.copyfile(path, path.with_stem(f"{path.stem}-copy-{number}"))
        for number in range(1, times)
        for path in paths
    ]
    os.sync()
    return paths + copies
