"""Asks the processors of `transformers`, in a process apart, as chat/oracle.py does.

They run on Pillow and numpy. The numbers of tokens are those of the real models, but where the
size of the pixels does not matter to those, it is made small.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ORACLES = Path(sys.prefix) / "oracles"


def ask(requests):
    """What `tokenize` gives for each dict of arguments."""
    environment = os.environ | {"PYTHONPATH": str(ORACLES), "TRANSFORMERS_VERBOSITY": "error"}
    done = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps(requests),
        env=environment | {"USE_TORCH": "0", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def processor_of(model, folder):
    """The processor of a kind of model, with the tokenizer and the template in a folder."""
    import transformers as t

    tokenizer = t.PreTrainedTokenizerFast.from_pretrained(folder)
    template = json.loads(Path(folder, "chat_template.json").read_text())["chat_template"]
    shared = {"tokenizer": tokenizer, "chat_template": template}
    raw = {"do_normalize": False, "do_rescale": False, "resample": 0}

    if model == "llava":
        sides = {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}}
        return t.LlavaProcessor(
            t.LlavaImageProcessorPil(**sides, **raw),
            patch_size=2,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            **shared,
        )
    if model == "gemma3":
        images = t.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}, **raw)
        return t.Gemma3Processor(images, image_seq_length=256, **shared)
    if model == "qwen2_vl":
        # Its part for videos needs torchvision, and is never used here.
        class WithoutVideos(t.Qwen2VLProcessor):
            def check_argument_for_proper_class(self, name, argument):
                if name != "video_processor":
                    super().check_argument_for_proper_class(name, argument)

        return WithoutVideos(t.Qwen2VLImageProcessorPil(**raw), **shared)

    images = t.Idefics3ImageProcessorPil(
        size={"longest_edge": 2048},
        max_image_size={"longest_edge": 512},
        do_image_splitting=model == "smolvlm",
        do_pad=False,
        **raw,
    )
    return t.Idefics3Processor(images, image_seq_len=64, **shared)


def tokenize(model, folder, chats):
    """The tokens of each chat, whose image parts have paths."""
    processor = processor_of(model, folder)
    found = []
    for chat in chats:
        (tokens,) = processor.apply_chat_template(
            chat["messages"], tokenize=True, add_generation_prompt=chat.get("is_prompt", False)
        )
        found.append(list(map(int, tokens)))
    return found


if __name__ == "__main__":
    json.dump([tokenize(**each) for each in json.load(sys.stdin)], sys.stdout)
