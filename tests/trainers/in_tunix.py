"""Tunix's real trainers and models, on real hosts. `make test-trainers` runs these.

The losses are held against an oracle that shares no code with hostglobal: it writes out each
conversation's tokens itself, and runs the model on that one conversation, from position 0.
"""

import functools
import importlib
import os
import re
import signal

os.environ |= {"NO_GCE_CHECK": "true", "WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import tokenizers
from flax import nnx
from orbax.checkpoint import v1 as ocp
from tunix.sft import checkpoint_options, peft_trainer
from tunix.sft.dpo import dpo_trainer

import hostglobal as hg
from hostglobal.integrations import tunix, tunix_losses
from tests.data.text import corpus
from tests.data.text.chat.conversations import CHATML, assistant, spec_with, user
from tests.helpers import ROOT
from tests.trainers import data

LENGTH = 96
RATE = 0.5
TEXTS = [" ".join(text.split()) for text in corpus.PARAGRAPHS if len(text.split()) > 8]
STEPS = {
    "chats": f"""
    - chat: {{tokenizer: tokenizer.json, template: chat.jinja}}
    - pack: {{seq_len: {LENGTH}, pad_id: PAD}}""",
    "pairs": """
    - preferences: {tokenizer: tokenizer.json, template: chat.jinja}""",
}
PADDING = """pad:
  values: {chosen: &side {tokens: PAD, loss_mask: false}, rejected: *side}
  lengths: [64]
"""
FILE = """
source:
  kind: jsonl
  paths: train.jsonl
  then: &steps STEPS
batch_size: 8
loaders:
  train: {shuffle: true, epochs: null}
  eval: {source: {kind: jsonl, paths: eval.jsonl, then: *steps}}
"""


def record(number, kind):
    """A conversation of its own length. Each has a space, which is also the token of padding."""
    text = TEXTS[number % len(TEXTS)]
    question = f"{number} {text[: number % 5]}"
    answer = f"{text[5 : 6 + number % 7]} ."
    if kind == "pairs":
        return {"prompt": question, "chosen": answer, "rejected": f"no {text[: number % 4]}!"}
    messages = [user(question), assistant(answer)]
    if number % 4 == 0:
        messages += [user("and?"), assistant("so")]
    return {"messages": messages}


def write(folder, kind, train=100, held_out=27):
    corpus.write_tokenizer(folder, spec_with([], special=["<|im_start|>", "<|im_end|>"]))
    (folder / "chat.jinja").write_text(CHATML)
    records = [record(number, kind) for number in range(train + held_out)]
    corpus.write_jsonl(folder / "train.jsonl", records[:train])
    corpus.write_jsonl(folder / "eval.jsonl", records[train:])
    text = FILE.replace("STEPS", STEPS[kind]) + (PADDING if kind == "pairs" else "")
    (space,) = encode(folder, " ")
    (folder / "data.yaml").write_text(text.replace("PAD", str(space)))
    return folder / "data.yaml"


# Tunix's models and trainers.

SIZES = {"embed_dim": 16, "hidden_dim": 16, "num_heads": 2, "head_dim": 8, "num_kv_heads": 2}
ROTARY = SIZES | {"vocab_size": data.VOCABULARY, "rope_theta": 100, "norm_eps": 1e-6}
GEMMA = SIZES | {"num_embed": data.VOCABULARY, "sliding_window_size": 12}
FLOAT = {"dtype": jnp.float32, "param_dtype": jnp.float32}
RECURRENT = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "full_attention_interval": 2}
RECURRENT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "partial_rotary_factor": 0.5}
GEMMA_2 = {"final_logit_softcap": 30.0, "use_post_attn_norm": True, "use_post_ffw_norm": True}
MODELS = {
    "llama3": ("Llama3", ROTARY),
    "qwen2": ("Qwen2", ROTARY | FLOAT),
    "qwen3": ("Qwen3", ROTARY),
    "qwen3p5": ("Qwen3p5", ROTARY | FLOAT | RECURRENT | {"num_layers": 2}),
    "gemma": ("Gemma", GEMMA | GEMMA_2),
    "gemma3": ("Gemma3", GEMMA | {"param_dtype": jnp.float32}),
    "gemma4": ("Gemma4", GEMMA),
}


def make_model(family="qwen3", *, mesh, seed=0):
    """A tiny model whose weights are large enough for every token that it sees to matter."""
    module = importlib.import_module(f"tunix.models.{family}.model")
    name, settings = MODELS[family]
    if family == "gemma":
        settings = settings | {"attention_types": [module.AttentionType.LOCAL_SLIDING]}
    config = module.ModelConfig(**{"num_layers": 1} | settings)
    model = nnx.eval_shape(lambda: getattr(module, name)(config, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(seed)

    def filled(leaf, spec):
        values = rng.normal(0, 0.5, leaf.shape).astype(leaf.dtype)
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(leaf.shape, sharding, values.__getitem__)

    state = nnx.state(model)
    nnx.update(model, jax.tree.map(filled, state, nnx.get_partition_spec(state)))
    return model


def mesh_of(devices):
    return jax.sharding.Mesh(np.reshape(devices, (-1, 1)), ("fsdp", "tp"))


@pytest.fixture
def mesh():
    with mesh_of(jax.devices()[:2]) as mesh:
        yield mesh


def make_trainer(kind, mesh, out=None, *, model=None, optimizer=None, every=2, **settings):
    usual = {"eval_every_n_steps": 3, "max_steps": 6}
    if out is not None:
        usual["checkpoint_root_directory"] = str(out)
        usual["checkpointing_options"] = checkpoint_options.create_checkpointing_options(
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(every)
        )
    model = model or make_model(mesh=mesh)
    optimizer = optimizer or optax.sgd(RATE)
    if kind == "chats":
        config = peft_trainer.TrainingConfig(**usual | settings)
        return peft_trainer.PeftTrainer(model, optimizer, config)
    config = dpo_trainer.DPOTrainingConfig(**usual | settings)
    reference = make_model(seed=1, mesh=mesh) if config.algorithm == "dpo" else None
    return dpo_trainer.DPOTrainer(model, reference, optimizer, config)


def logged(trainer, mode, name="loss"):
    if not trainer.metrics_logger.metric_exists("", name, mode):
        return []
    return trainer.metrics_logger.get_metric_history("", name, mode).tolist()


# The oracle.


def encode(folder, text):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode(text, add_special_tokens=False).ids


def written_out(folder, messages):
    """A conversation's tokens in ChatML, and whether each is one that the assistant says."""
    tokens = []
    is_target = []
    for message in messages:
        header = encode(folder, f"<|im_start|>{message['role']}\n")
        said = encode(folder, f"{message['content']}<|im_end|>")
        tokens += header + said + encode(folder, "\n")
        is_target += [False] * len(header) + [message["role"] == "assistant"] * len(said) + [False]
    return tokens, is_target


def log_probabilities(model, conversations):
    """Of each conversation's targets together, and how many those are."""
    # What follows a conversation in its row cannot bear on it, since attention is causal.
    tokens = np.zeros((len(conversations), LENGTH), np.int32)
    is_target = np.zeros(tokens.shape, bool)
    for row, (its_tokens, its_targets) in enumerate(conversations):
        tokens[row, : len(its_tokens)] = its_tokens
        is_target[row, : len(its_tokens)] = its_targets
    positions = np.tile(np.arange(LENGTH), (len(tokens), 1))
    causal = np.tile(np.tri(LENGTH, dtype=bool), (len(tokens), 1, 1))
    logits, _ = model(jnp.array(tokens), jnp.array(positions), None, jnp.array(causal))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    return -(losses * is_target[:, 1:]).sum(axis=1), is_target.sum(axis=1)


def chat_loss(model, folder, records):
    conversations = [written_out(folder, each["messages"]) for each in records]
    totals, counts = log_probabilities(model, conversations)
    return -totals.sum() / counts.sum()


def answers(folder, records, side):
    return [written_out(folder, [user(x["prompt"]), assistant(x[side])]) for x in records]


def rewards(model, reference, folder, records, side):
    conversations = answers(folder, records, side)
    own, _ = log_probabilities(model, conversations)
    return 0.1 * (own - log_probabilities(reference, conversations)[0])


def dpo_loss(model, folder, records, reference):
    chosen = rewards(model, reference, folder, records, "chosen")
    rejected = rewards(model, reference, folder, records, "rejected")
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def expected(loss, model, folder, name, **others):
    """A loss of the oracle's, on all the records of one file."""
    records = data.notes(folder / f"{name}.jsonl")
    jitted = nnx.jit(lambda model, others: loss(model, folder, records, **others))
    return float(jitted(model, others))


# The losses.


@pytest.mark.parametrize("family", MODELS)
def test_every_family_of_models_has_the_loss_of_each_conversation_alone(tmp_path, mesh, family):
    path = write(tmp_path, "chats")
    assert data.batches(path, "eval")[0]["segment_ids"].max() > 1
    model = make_model(family, mesh=mesh)
    trainer = make_trainer("chats", mesh, model=model, max_steps=0)
    tunix.train(trainer, path)
    loss = expected(chat_loss, model, tmp_path, "eval")
    assert logged(trainer, "eval") == pytest.approx([loss], rel=2e-5)


@pytest.mark.parametrize("family", ["gemma", "qwen3p5"])
def test_a_model_with_lora_keeps_conversations_apart_and_learns(tmp_path, mesh, family):
    path = write(tmp_path, "chats")
    model = make_model(family, mesh=mesh)
    loss = expected(chat_loss, model, tmp_path, "eval")
    provider = qwix.LoraProvider(module_path=".*gate_proj|.*down_proj", rank=2, alpha=2)
    tokens = jnp.ones((2, 4), jnp.int32)
    inputs = (tokens, tokens, None, jnp.ones((2, 4, 4), bool))
    model = qwix.apply_lora_to_model(model, provider, *inputs, rngs=nnx.Rngs(0))
    trainer = make_trainer("chats", mesh, model=model, max_steps=3, optimizer=optax.sgd(0.05))
    tunix.train(trainer, path)
    before, after = logged(trainer, "eval")
    assert before == pytest.approx(loss, rel=2e-5) and after < before


@pytest.mark.parametrize("kind", ["chats", "pairs"])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_an_update_follows_the_gradient_of_the_whole_batch(tmp_path, mesh, kind, accumulation):
    """The batch has all the records, and is short, so the last micro-batch is only padding."""
    path = write(tmp_path, kind, train=5, held_out=11)
    config = hg.load_config(path, overrides=["loaders.train.epochs=1", "remainder=pad"])
    model = make_model(mesh=mesh)
    loss = chat_loss
    if kind == "pairs":
        loss = functools.partial(dpo_loss, reference=make_model(seed=1, mesh=mesh))
    records = data.notes(tmp_path / "train.jsonl")
    value, gradient = nnx.jit(nnx.value_and_grad(lambda x: loss(x, tmp_path, records)))(model)
    held_out = expected(loss, model, tmp_path, "eval")
    updated = jax.tree.map(lambda x, slope: x - RATE * slope, nnx.state(model, nnx.Param), gradient)

    trainer = make_trainer(kind, mesh, max_steps=None, gradient_accumulation_steps=accumulation)
    tunix.train(trainer, config)
    assert (trainer.train_steps, trainer.iter_steps) == (1, accumulation)
    assert logged(trainer, "train") == pytest.approx([float(value)], rel=1e-4)
    assert logged(trainer, "eval") == pytest.approx([held_out], rel=1e-4)
    close = functools.partial(np.testing.assert_allclose, atol=1e-4)
    jax.tree.map(close, nnx.state(trainer.model, nnx.Param), updated)


@pytest.mark.parametrize("algorithm", ["dpo", "orpo"])
def test_pairs_have_the_metrics_of_tunixs_own_layout_with_no_padded_rows(tmp_path, mesh, algorithm):
    path = write(tmp_path, "pairs", held_out=10)
    records = data.notes(tmp_path / "eval.jsonl")
    batch = {}
    for side in ("chosen", "rejected"):
        for row, (tokens, is_target) in enumerate(answers(tmp_path, records, side)):
            start = is_target.index(True)
            for name, part in (("prompt", tokens[:start]), (side, tokens[start:-1])):
                places = slice(32 - len(part), 32) if name == "prompt" else slice(len(part))
                batch.setdefault(f"{name}_ids", np.zeros((10, 32), np.int32))[row, places] = part
                batch.setdefault(f"{name}_mask", np.zeros((10, 32), np.int32))[row, places] = 1
    settings = {"algorithm": algorithm, "label_smoothing": 0.1, "max_steps": 0}
    settings["enable_prompt_loss_orpo"] = False  # Tunix's would predict a token from its padding
    alone = make_trainer("pairs", mesh, **settings)
    alone.train([], [batch])

    # Each side has a length of its own, and padding that would count if its values were believed.
    pad = "{{values: {{{}: {{tokens: 9999, loss_mask: true}}}}, lengths: [{}]}}"
    pads = f"pad=[{pad.format('chosen', 64)}, {pad.format('rejected', 48)}]"
    ours = make_trainer("pairs", mesh, **settings)
    tunix.train(ours, hg.load_config(path, overrides=[pads]))
    names = ["loss", "rewards/chosen", "rewards/margin", "rewards/accuracy", "log_probs/rejected"]
    for name in names + ["sft_loss", "or_loss"] * (algorithm == "orpo"):
        (value,) = logged(alone, "eval", name)
        assert logged(ours, "eval", name) == pytest.approx([value], rel=1e-4), name


def test_orpo_learns_each_token_of_the_prompt_but_the_first_and_no_padding(tmp_path, mesh):
    def sft_loss(model, folder, records):
        whole = [tokens[:-1] for tokens, _ in answers(folder, records, "chosen")]
        conversations = [(tokens, np.arange(len(tokens)) > 0) for tokens in whole]
        totals, counts = log_probabilities(model, conversations)
        return -(totals / counts).mean()

    path = write(tmp_path, "pairs", train=5)
    trainer = make_trainer("pairs", mesh, algorithm="orpo", max_steps=None, eval_every_n_steps=1)
    losses = [expected(sft_loss, trainer.model, tmp_path, name) for name in ("train", "eval")]
    tunix.train(
        trainer, hg.load_config(path, overrides=["loaders.train.epochs=1", "remainder=pad"])
    )
    before, after = logged(trainer, "eval", "sft_loss")
    assert [*logged(trainer, "train", "sft_loss"), before] == pytest.approx(losses, rel=1e-4)
    assert after < before


def test_pairs_in_batches_by_length_are_evaluated_exactly(tmp_path, mesh):
    path = write(tmp_path, "pairs")
    overrides = ["batch_size={budget: 384, multiple: 2}", "pad.lengths=[32, 48]"]
    trainer = make_trainer("pairs", mesh, max_steps=2)
    loss = expected(dpo_loss, trainer.model, tmp_path, "eval", reference=trainer.ref_model)
    tunix.train(trainer, hg.load_config(path, overrides=overrides))
    assert logged(trainer, "eval") == pytest.approx([loss], rel=1e-4)


def test_rows_may_be_split_along_their_length_too(tmp_path):
    path = write(tmp_path, "chats")
    settings = {"data_sharding_axis": ("fsdp", "tp"), "gradient_accumulation_steps": 2}
    with jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("fsdp", "tp")) as mesh:
        trainer = make_trainer("chats", mesh, max_steps=0, **settings)
        tunix.train(trainer, path)
        loss = expected(chat_loss, trainer.model, tmp_path, "eval")
    assert logged(trainer, "eval") == pytest.approx([loss], rel=2e-5)


# Real hosts.


def on_host(path, kind, out, settings, killed_at, fails_at):
    """Trains, and notes each micro-batch. It gives the losses, and each example that was read."""
    convert = tunix_losses.Rows.convert if kind == "chats" else tunix_losses.Pairs.convert
    load = tunix._Feed.load_next_train_batch
    read = []
    is_failing = False

    def noted_convert(self, example):
        if is_failing and jax.process_index() == 1:
            raise OSError("the disk is gone")
        converted = convert(self, example)
        read.append(tokens_of(converted).tolist())
        return converted

    def noted_load(self, trainer):
        nonlocal is_failing
        is_failing = is_failing or trainer.train_steps == fails_at
        if trainer.iter_steps == killed_at:
            trainer.checkpoint_manager.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        batch = load(self, trainer)
        if batch is not None:
            data.note(out.with_suffix(".batches"), tokens_of(batch))
        return batch

    tunix_losses.Rows.convert = tunix_losses.Pairs.convert = noted_convert
    tunix._Feed.load_next_train_batch = noted_load
    with mesh_of(jax.devices()) as mesh:
        trainer = make_trainer(kind, mesh, out, optimizer=optax.adam(0.01), **settings)
        try:
            tunix.train(trainer, path)
        except Exception as error:
            return type(error).__name__, str(error)
    return logged(trainer, "train"), logged(trainer, "eval"), read


def tokens_of(example):
    return example["inputs"] if "inputs" in example else example["chosen"]["tokens"]


def rows_of(batches):
    """The rows of tokens in our own loader's batches. In packed rows, Tunix gets 0 as padding."""
    rows = []
    for batch in batches:
        is_kept = batch["segment_ids"] > 0 if "segment_ids" in batch else True
        rows += (tokens_of(batch) * is_kept).tolist()
    return rows


def run(path, kind, out, hosts, devices, killed_at=None, fails_at=None, **settings):
    out.with_suffix(".batches").unlink(missing_ok=True)
    arguments = (path, kind, out, settings, killed_at, fails_at)
    return hg.testing.run_hosts(on_host, hosts=hosts, devices=devices, args=arguments, timeout=600)


def rows_trained(out):
    return [row for batch in data.notes(out.with_suffix(".batches")) for row in batch]


@pytest.mark.parametrize(
    ("kind", "first", "second"), [("chats", (2, 2), (4, 1)), ("pairs", (1, 2), (2, 1))]
)
def test_a_run_killed_within_an_accumulation_resumes_on_other_hosts(tmp_path, kind, first, second):
    path = write(tmp_path, kind, train=900)  # so that no row comes twice
    steps = {"max_steps": 15, "every": 12, "eval_every_n_steps": 5}
    ((losses, evaluations, _),) = run(path, kind, tmp_path / "whole", 1, 1, **steps)
    rows = rows_trained(tmp_path / "whole")
    assert rows == rows_of(data.batches(path, "train", 15))
    assert len(losses) == 15 and evaluations[-1] < evaluations[0]

    out = tmp_path / "broken"
    with pytest.raises(hg.testing.HostExitError, match="signal"):
        run(path, kind, out, *first, killed_at=27, gradient_accumulation_steps=2, **steps)
    assert rows_trained(out) == rows[: 27 * 4]

    accumulation = 2 if kind == "chats" else 4
    results = run(path, kind, out, *second, gradient_accumulation_steps=accumulation, **steps)
    assert rows_trained(out) == rows[12 * 8 :]
    for own_losses, own_evaluations, _ in results:
        assert own_losses == pytest.approx(losses[12:], rel=1e-3)
        assert own_evaluations[-1] == pytest.approx(evaluations[-1], rel=1e-3)

    # Every new loader tries its transform on rows of step 0. No other earlier row is read.
    read = [example for *_, examples in results for example in examples]
    was_read = [any(row[: len(example)] == example for example in read) for row in rows]
    assert not any(was_read[8 : 12 * 8]) and all(was_read[12 * 8 :])


def test_an_input_error_on_one_host_fails_all_and_keeps_the_last_checkpoint(tmp_path):
    path = write(tmp_path, "chats")
    out = tmp_path / "out"
    settings = {"max_steps": 20, "every": 1, "eval_every_n_steps": 100}
    results = run(path, "chats", out, 2, 1, fails_at=2, **settings)
    assert [name for name, _ in results] == ["HostFailedError", "OSError"]
    assert all("the disk is gone" in message for _, message in results)
    steps = len(rows_trained(out)) // 8
    assert 2 <= steps < 20 and (out / str(steps)).exists()


# Checkpoints.


def batches_of(monkeypatch):
    """A list that gets the tokens of each micro-batch that is trained on."""
    load = tunix._Feed.load_next_train_batch
    rows = []

    def noted(self, trainer):
        batch = load(self, trainer)
        if batch is not None:
            rows.extend(tokens_of(batch).tolist())
        return batch

    monkeypatch.setattr(tunix._Feed, "load_next_train_batch", noted)
    return rows


def test_a_steered_run_resumes_from_its_last_checkpoint_which_seen_reads(
    tmp_path, mesh, monkeypatch
):
    path = data.write_mix(tmp_path)
    batches, seen = data.steered_run(path, 6)
    rows = batches_of(monkeypatch)
    for max_steps in (3, 6):  # 3 is saved only since it is the last
        settings = {"max_steps": max_steps, "gradient_accumulation_steps": 2, "every": 100}
        trainer = make_trainer("chats", mesh, tmp_path / "out", **settings)
        tunix.train(trainer, path, before_step=data.steer)
    assert rows == rows_of(batches)
    counts = data.seen_in(path, tmp_path / "out/6")
    assert counts == seen[5]


def test_a_save_within_an_accumulation_has_the_state_of_whole_steps(tmp_path, mesh, monkeypatch):
    path = write(tmp_path, "chats")
    settings = {"max_steps": 4, "gradient_accumulation_steps": 2, "every": 100}
    trainer = make_trainer("chats", mesh, tmp_path / "out", **settings)

    def interrupt(aux):
        if trainer.iter_steps == 5:
            raise KeyboardInterrupt

    trainer._post_process_train_step = interrupt
    with pytest.raises(KeyboardInterrupt):
        tunix.train(trainer, path)
    trainer.close()
    with pytest.raises(hg.ConfigError, match="has been run already"):
        tunix.train(trainer, path)

    rows = batches_of(monkeypatch)
    tunix.train(make_trainer("chats", mesh, tmp_path / "out", **settings), path)
    assert rows == rows_of(data.batches(path, "train", 4)[2:])


def test_a_checkpoint_of_other_data_or_of_none_is_refused(tmp_path, mesh, monkeypatch):
    path = write(tmp_path, "chats")
    out = tmp_path / "out"
    trainer = make_trainer("chats", mesh, out)
    trainer.checkpoint_manager.save(2, trainer.model, trainer.optimizer, force=True)
    trainer.checkpoint_manager.close()

    rows = batches_of(monkeypatch)
    trainer = make_trainer("chats", mesh, out, max_steps=3)
    with pytest.raises(hg.StateError, match="Set start_step to 0 .* or to 2"):
        tunix.train(trainer, path)
    tunix.train(trainer, path, start_step=2)
    tunix.train(make_trainer("chats", mesh, out, max_steps=4), path, start_step=2)
    assert rows == rows_of(data.batches(path, "train", 4)[2:])

    with pytest.raises(hg.StateError, match="seed"):
        tunix.train(make_trainer("chats", mesh, out), hg.load_config(path, overrides=["seed=1"]))


# Refusals.


@pytest.mark.parametrize(
    ("kind", "settings", "overrides", "message"),
    [
        ("chats", {}, ["microbatches=2"], "microbatches"),
        ("chats", {}, ["loaders.train={epochs: null}"], "whether to shuffle"),
        ("chats", {}, ["loaders.eval.epochs=null"], "eval never ends"),
        ("chats", {"max_steps": 99}, ["loaders.train.epochs=1", "remainder=drop"], "max_steps=99"),
        ("chats", {"max_seq_tokens_per_device": 96}, [], "max_seq_tokens_per_device=96"),
        ("chats", {"data_sharding_axis": ("data",)}, [], "data_sharding_axis"),
        ("chats", {"gradient_accumulation_steps": 3}, [], "gradient_accumulation_steps=3"),
        ("chats", {"gradient_accumulation_steps": 8}, [], "gradient_accumulation_steps=8"),
        ("pairs", {"max_prompt_length": 32}, [], "max_prompt_length=32"),
        ("pairs", {}, ["pad.side=left"], "side: left"),
        ("pairs", {}, ["pad=null"], "has no pad"),
        ("pairs", {"gradient_accumulation_steps": 2}, ["batch_size={budget: 512}"], "a budget"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, mesh, kind, settings, overrides, message):
    config = hg.load_config(write(tmp_path, kind), overrides=overrides)
    trainer = make_trainer(kind, mesh, **settings)
    with pytest.raises(hg.HostGlobalError, match=message):
        tunix.train(trainer, config)
    assert trainer.iter_steps == 0


def test_a_trainer_with_an_input_or_a_loss_of_its_own_is_refused(tmp_path, mesh):
    path = write(tmp_path, "chats")
    for name in ("loss_fn", "gen_model_input_fn", "data_hooks"):
        trainer = make_trainer("chats", mesh)
        getattr(trainer, f"with_{name}")(lambda x: x)
        with pytest.raises(hg.ConfigError, match=name):
            tunix.train(trainer, path)
    with pytest.raises(hg.HostGlobalError, match="use its DPOTrainer"):
        tunix.train(make_trainer("chats", mesh), write(tmp_path, "pairs"))


def test_workers_give_the_same_batches(tmp_path, mesh, monkeypatch):
    path = write(tmp_path, "chats")
    rows = batches_of(monkeypatch)
    config = hg.load_config(path, overrides=["loaders.train.workers=1"])
    tunix.train(make_trainer("chats", mesh, max_steps=2), config)
    assert rows == rows_of(data.batches(path, "train", 2))


def test_the_manuals_program_trains_and_evaluates(tmp_path, mesh, monkeypatch):
    page = (ROOT / "docs/how-to/use-tunix.md").read_text()
    write(tmp_path, "chats")
    records = [record(number, "chats") | {"id": number} for number in range(200)]
    corpus.write_jsonl(tmp_path / "data/chats.jsonl", records)
    text = re.search(r"```yaml\n(.*?)```", page, re.S)[1]
    text = re.sub(r"tokenizer: [^}]*", "tokenizer: tokenizer.json, template: chat.jinja", text)
    (tmp_path / "data.yaml").write_text(text)

    program = re.search(r"```text\n(.*?)```", page, re.S)[1]
    program = program.replace("/checkpoints", str(tmp_path / "out")).replace("1000", "2")
    names = {"model": make_model(mesh=mesh), "mesh": mesh}
    monkeypatch.chdir(tmp_path)
    exec(program, names)
    assert len(logged(names["trainer"], "train")) == 2 and logged(names["trainer"], "eval")
    assert (tmp_path / "out/2").exists()
