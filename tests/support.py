"""Tiny models with random weights, and the plain computation that results are compared with."""

import csv
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hookscope.core.options import Options
from hookscope.data.reading import read_prompts
from hookscope.text.encoding import Encoder

EXACT = 1e-4
VOCABULARY, HIDDEN, DEPTH = 260, 32, 3
# With the default initialisation attention hardly matters, and a wrong mask would pass.
COMMON = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": DEPTH, "initializer_range": 0.15}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = {"num_attention_heads": 4}
MODERN = HEADS | {"num_key_value_heads": 2, "intermediate_size": 48, "max_position_embeddings": 2048}
FAMILIES = {
    "llama": MODERN,
    "qwen2": MODERN,
    "qwen3": MODERN | {"head_dim": 8},
    "qwen3_moe": MODERN | {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen2_moe": MODERN | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "mistral": MODERN | {"sliding_window": 9},
    "gemma2": MODERN | {"head_dim": 8, "sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": MODERN
    | {"head_dim": 8, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "gpt_oss": MODERN | {"head_dim": 8, "sliding_window": 9, "num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": MODERN,
    "gpt2": HEADS,
    "gpt_neox": HEADS | {"intermediate_size": 48},
    "opt": HEADS | {"ffn_dim": 48, "word_embed_proj_dim": HIDDEN, "init_std": 0.15},
    "bloom": HEADS,
    "falcon": HEADS,
    "mamba": {"state_size": 4},
    "lfm2": MODERN | {"layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_5_text": MODERN
    | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
PADDED = {"bloom", "mamba"}  # the families that cannot take the block-wise plan
if transformers.__version__.startswith("4."):
    PADDED |= {"falcon", "opt", "qwen2_moe", "lfm2"}
CHAT_TEMPLATE = (
    "<s>{% for turn in messages %}[{{ turn.role[0] }}]{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
HOSTILE = '=1+1</script><img src=x onerror="window.broken=1">'
_THINGS = ("owl", "fox", "eel", "yak", "bee", "elk", "ram", "hen", "cod", "emu", "gnu", "jay")
TASKS = [
    {"task": thing, "prompt": f"How old is the {thing}?", "context": f"The {thing} is {20 + n}.", "answer": 20 + n}
    for n, thing in enumerate(_THINGS)
] + [{"task": HOSTILE, "prompt": HOSTILE, "context": "The owl is 20.", "answer": HOSTILE}]


def tiny(family="llama", attention=None, seed=0, **overrides):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    config = AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, MODERN) | overrides)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def byte_tokenizer(chat=True):
    """One token a byte, with a BOS in front."""
    names = ["<pad>", "<s>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return tokenizer


def with_template(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@cache
def real_tokenizer(name):
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot download {name}")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def rows_of(tokenizer, prompts, answers=None, **options):
    """The tokens that any call would run, without a model."""
    source = SimpleNamespace(
        tokenizer=tokenizer,
        spec=SimpleNamespace(context_length=None, vocabulary=None),
        image_token=None,
        known_special_ids=[],
    )
    return Encoder(source, Options(**options)).rows(read_prompts(prompts, Options(), answers=answers))


def random_ids(length, seed=0):
    return np.random.default_rng([seed, length]).integers(4, VOCABULARY, length).tolist()


def branching():
    """Prompts that share a prefix, lie inside one another, repeat, or share nothing."""
    stem = random_ids(23)
    return [stem + random_ids(9), random_ids(5), stem[:11], stem + random_ids(14), stem[:11], [7], stem[:3] + [9] * 17]


def blocks_of(model):
    depth = model.config.get_text_config().num_hidden_layers
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth)


def outputs_of(model, ids, modules):
    """Each module's output for one unpadded prompt, by plain hooks: [tokens, modules, width]."""
    found = {}

    def keep(module, _args, output):
        output = output[0] if isinstance(output, tuple) else output
        found[module] = output.detach().reshape(len(ids), -1).clone()

    handles = [module.register_forward_hook(keep) for module in modules]
    with torch.no_grad():
        model(torch.tensor([ids], device=model.device), use_cache=False)
    for handle in handles:
        handle.remove()
    return torch.stack([found[module] for module in modules], 1).cpu()


def states_of(model, ids):
    """The residual stream of one unpadded prompt: [tokens, layers, hidden]."""
    blocks, first = blocks_of(model), []
    with blocks[0].register_forward_pre_hook(
        lambda _, args, kwargs: first.append((args[0] if args else kwargs["hidden_states"]).clone()), with_kwargs=True
    ):
        rest = outputs_of(model, ids, list(blocks))
    return torch.cat([first[0][0, :, None].cpu(), rest], 1)


def alone(model, prompts):
    """The last token of each prompt run by itself: [rows, layers, hidden]."""
    return torch.stack([states_of(model, ids)[-1] for ids in prompts])


def worst(found, expected):
    """The relative L2 distance of the worst single vector."""
    assert found.shape == expected.shape
    found, expected = found.double().cpu(), expected.double().cpu()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())


def padded(prompts, side="right", pad=0):
    width = max(map(len, prompts))

    def fill(values, filler):
        extra = [filler] * (width - len(values))
        return values + extra if side == "right" else extra + values

    return {
        "input_ids": torch.tensor([fill(ids, pad) for ids in prompts]),
        "attention_mask": torch.tensor([fill([1] * len(ids), 0) for ids in prompts]),
    }


@contextmanager
def tokens_through(*modules):
    """The number of tokens in each call of these modules. Their class is patched, so a proof of the model stands."""
    seen, real = [], type(modules[0]).forward

    def forward(module, state):
        if module in modules:
            seen.append(state.shape[:-1].numel())
        return real(module, state)

    with mock.patch.object(type(modules[0]), "forward", forward):
        yield seen


def footprint(model):
    """All that hookscope may change on a model for a while."""
    return [
        (list(m._forward_hooks), list(m._forward_pre_hooks), m.training, *map(vars(m).get, ("forward", "generate")))
        for m in model.modules()
    ], model.config._attn_implementation


def chat_ids(tokenizer, text):
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def logprobs_of(model, prompt, answer, **arguments):
    """Of each of the answer's tokens, by the plain forward."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer]), use_cache=False, **arguments).logits[0]
    return logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(answer)), answer].numpy()


def greedy_by_hand(model, prompt, count, ends=(2,)):
    """Without a cache, and without transformers' generate."""
    ids = list(prompt)
    with torch.no_grad():
        while len(ids) < len(prompt) + count:
            token = int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())
            if token in ends:
                break
            ids.append(token)
    return ids[len(prompt) :]


@contextmanager
def changed(module, start, stop, change):
    """A plain hook that changes a module's output at some tokens of one unpadded prompt."""

    def hook(_module, _args, output):
        state = (output[0] if isinstance(output, tuple) else output).clone()
        state[0, start:stop] = change(state[0, start:stop])
        return (state, *output[1:]) if isinstance(output, tuple) else state

    with module.register_forward_hook(hook):
        yield


def changed_input(module, start, stop, change):
    """The same for a module's input, which may be [tokens, width]."""

    def hook(_module, args):
        state = args[0].clone()
        flat = state.view(-1, state.shape[-1])
        flat[start:stop] = change(flat[start:stop])
        return state, *args[1:]

    return module.register_forward_pre_hook(hook)


@contextmanager
def blinded(model, span, since, blocks=None):
    """Plain hooks that close entries of the 4-D mask of one unpadded prompt. The model must use eager attention."""

    def hook(_block, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., since:, span[0] : span[1]] = torch.finfo(mask.dtype).min
        return args, kwargs | {"attention_mask": mask}

    with ExitStack() as hooks:
        for n, block in enumerate(blocks_of(model)):
            if blocks is None or n in blocks:
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def two_processes(*words, count=2, program=("-m", "hookscope"), fails=False):
    """Run the command line, or another program, under torchrun. Gives standard output, or error where it is to fail."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={count}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *launch, *map(str, (*program, *words))]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2]))},
    )
    assert bool(done.returncode) == fails, done.stderr
    return done.stderr if fails else done.stdout


def gemma4(**overrides):
    """Its last two blocks use the keys and values of the first two."""
    kinds = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 8, "sliding_window": 9}
    return tiny(
        "gemma4_text", num_kv_shared_layers=2, vocab_size_per_layer_input=VOCABULARY, **kinds | sizes | overrides
    )


def planted_rows(count, length=60, seed=0):
    """Texts of letters, each with a planted piece: digits in every second (`label` 1), and else capitals."""
    rng, rows = np.random.default_rng(seed), []
    for n in range(count):
        text = "".join(rng.choice(list("abcdefghij "), length + rng.integers(length // 2)))
        planted, at = "".join(rng.choice(list("0123456789" if n % 2 else "ABCDEFGHIJ"), 12)), rng.integers(1, length)
        rows.append({"text": text[:at] + planted + text[at:], "label": n % 2, "planted": planted})
    return rows


def distributions_of(model, ids):
    """The next token's log-probabilities after each token of one prompt, by the plain forward."""
    with torch.no_grad():
        return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0].double().log_softmax(-1).cpu()


# With the byte tokenizer: <s>[u]Hi</s>[a]Yes</s>[u]And?</s>[a]No.</s>
TURNS = [said("user", "Hi"), said("assistant", "Yes"), said("user", "And?"), said("assistant", "No.")]
REPLIED = [[10, 11, 12], [25, 26, 27]]  # the positions of the assistant's two messages


def ids_of_turns(tokenizer):
    return tokenizer.apply_chat_template(TURNS, return_dict=False)


def write_gguf(model, path):
    """A tiny llama of width 128."""
    writer, config, vocabulary = gguf.GGUFWriter(path, "llama"), model.config, byte_tokenizer().get_vocab()
    sizes = {"block_count": 3, "context_length": 2048, "embedding_length": 128, "feed_forward_length": 256}
    sizes |= {"head_count": 4, "head_count_kv": 2, "rope_dimension_count": 32, "vocab_size": config.vocab_size}
    for name, size in (sizes | {"layer_norm_rms_eps": config.rms_norm_eps}).items():
        getattr(writer, f"add_{name}")(size)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_merges(["a b"])
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # GGUF interleaves the rotated pairs
            weight = weight.view(-1, 2, 16, 128).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def saved_autoencoder(
    folder, hook="blocks.1.hook_resid_post", width=HIDDEN, features=48, seed=0, tensors=(), **settings
):
    """Files in SAELens's layout. Its features are the axes and their opposites, so it explains most of the variance."""
    noise = torch.randn(features, width, generator=torch.Generator().manual_seed(seed))
    decoder = torch.cat([torch.eye(width), -torch.eye(width)])[:features] + 0.03 * noise
    weights = {"W_enc": decoder.T.contiguous(), "W_dec": decoder, "b_enc": torch.full((features,), -0.02)}
    weights = weights | {"b_dec": torch.full((width,), 0.01)} | dict(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "sae_weights.safetensors")
    metadata = {"hook_name": hook} | settings.pop("metadata", {})
    (folder / "cfg.json").write_text(json.dumps({"architecture": "standard", "metadata": metadata} | settings))
    return weights
