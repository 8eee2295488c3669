"""Open a model: its shape and tokenizer at once, its weights only when the input has passed."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import has_offloaded_params
from safetensors import SafetensorError, safe_open
from torch import nn

from hookscope.engine.options import Options
from hookscope.errors import HookscopeError, first_line, listing
from hookscope.hooks.blocks import Stack, find_stack
from hookscope.hooks.stream import replaced


class Source:
    """A loaded model, a hub name or a folder. `outline` has the model's structure, maybe without weights."""

    def __init__(self, model: nn.Module | str | Path, tokenizer: Any, options: Options) -> None:
        self._options, self._tokenizer = options, tokenizer
        self._hub = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
        self._name = str(Path(model).expanduser()) if isinstance(model, str | Path) else None
        if self._name is None:
            for name in ("dtype", "device", "revision", "stream_weights"):
                if getattr(options, name):
                    raise HookscopeError(f"{name}= applies to loading. Pass a name or folder, or leave it out.")
            self.outline = find_stack(model, options.blocks)  # type: ignore[arg-type]
            return
        self._name = model if isinstance(model, str) and not Path(self._name).exists() else self._name
        self._device = _checked_device(options.device)
        with _explained(self._name):
            config = transformers.AutoConfig.from_pretrained(self._name, **self._hub)
            self._class = _model_class(config)
            with torch.device("meta"):
                if hasattr(self._class, "from_config"):
                    outline = self._class.from_config(config, trust_remote_code=options.trust_remote_code)
                else:
                    outline = self._class._from_config(config)
        self.outline = find_stack(outline, options.blocks)

    @cached_property
    def tokenizer(self) -> Any:
        if self._tokenizer is not None and not isinstance(self._tokenizer, str | Path):
            return self._tokenizer
        name = self._tokenizer or getattr(getattr(self.outline.model, "config", None), "_name_or_path", None)
        if not name:
            raise HookscopeError("Text needs a tokenizer, and this model names none. Pass tokenizer=, or token ids.")
        with _explained(f"the tokenizer of {name}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **({} if self._tokenizer else self._hub))
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:  # transformers makes an empty one without files
            raise HookscopeError(f"{name} has no tokenizer files. Save the tokenizer beside the model, or pass ids.")
        return tokenizer

    @cached_property
    def stack(self) -> Stack:
        """The model with its weights."""
        if self._name is None:
            return self.outline
        options = self._options
        dtype = options.dtype or ("float32" if self._device == "cpu" else "auto")
        extra: dict[str, Any] = {"dtype": dtype if dtype == "auto" else getattr(torch, dtype)}
        if getattr(self.outline.config, "attn_logit_softcapping", None):
            extra["attn_implementation"] = "eager"  # the only one that caps everywhere
        if options.stream_weights or self._device != "cpu":
            spill = tempfile.TemporaryDirectory(prefix="hookscope-")  # for weights that loading has to convert
            extra["offload_folder"] = spill.name
            extra["device_map"] = self._streaming_map() if options.stream_weights else self._device
        with _explained(self._name), _unmapped() if options.stream_weights else nullcontext():
            model, report = self._class.from_pretrained(self._name, output_loading_info=True, **self._hub, **extra)
        if "offload_folder" in extra:
            weakref.finalize(model, spill.cleanup)
        stack = find_stack(model, options.blocks)
        if missing := sorted(key for key in report["missing_keys"] if key.startswith(tuple(stack.names))):
            raise HookscopeError(f"{self._name} lacks weights that its config names ({listing(missing, 3)}). Check it.")
        return stack

    @cached_property
    def about(self) -> dict[str, Any]:
        """What tells this model from any other: its commit on the hub, or a hash over samples of its weights."""
        about, digest = self.outline.about, hashlib.sha256()
        if self._name is None:
            for weight in (weight for weight in self.outline.model.parameters() if not weight.is_meta):
                sample = weight.detach().flatten()[:: weight.numel() // 16 + 1]
                digest.update(sample.cpu().float().numpy().tobytes())
        elif Path(self._name).is_dir():
            files = (path for path in Path(self._name).iterdir() if path.suffix in (".safetensors", ".bin"))
            digest.update((Path(self._name) / "config.json").read_bytes())
            for path in sorted(files):
                with path.open("rb") as file:
                    for start in range(0, path.stat().st_size, path.stat().st_size // 256 + 1):
                        file.seek(start)
                        digest.update(file.read(4096))
        else:
            config = transformers.utils.cached_file(self._name, "config.json", revision=self._options.revision)
            return about | {"revision": Path(config).parent.name}
        return about | {"weights_sha256": digest.hexdigest()}

    def _streaming_map(self) -> dict[str, str]:
        """Blocks, embeddings and the head stay on disk; the small rest is loaded."""
        model: Any = self.outline.model
        device = str(torch.accelerator.current_accelerator()) if self._device == "auto" else self._device
        large = [*self.outline.blocks, model.get_input_embeddings(), model.get_output_embeddings()]
        places: dict[str, str] = {}

        def place(module: nn.Module, name: str) -> None:
            if module in large or not any(inner in large for inner in module.modules()):
                places[name] = "disk" if module in large else device
                return
            for part, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                places[f"{name}.{part}".lstrip(".")] = device
            for part, child in module.named_children():
                place(child, f"{name}.{part}".lstrip("."))

        place(model, "")
        return places


@contextmanager
def weights_held(module: nn.Module) -> Iterator[None]:
    """Read a module's offloaded weights once for many calls, and drop them after."""
    with ExitStack() as held:
        for inner in filter(has_offloaded_params, module.modules()):
            wrapper: Any = inner._hf_hook
            held.callback(wrapper.post_forward, inner, None)
            wrapper.pre_forward(inner)
            held.enter_context(replaced(wrapper, "offload", False))
        yield


def _unmapped() -> AbstractContextManager:
    """transformers converts even the weights that stay on disk, and a mapped file would stay resident to the end."""

    def opened(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | ({"backend": "pread"} if "backend" in kwargs else {}))

    return replaced(transformers.modeling_utils, "safe_open", opened)


def _checked_device(device: Any) -> str:
    if device in (None, "auto"):
        return "auto" if torch.accelerator.is_available() else "cpu"
    try:
        return str(torch.empty(1, device=device).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise HookscopeError(f"Cannot use the device {device!r} ({first_line(error)}). Try cpu.") from None


def _model_class(config: Any) -> Any:
    remote = getattr(config, "auto_map", None) and not type(config).__module__.startswith("transformers.")
    if not remote and (saved := getattr(transformers, (config.architectures or [""])[0], None)):
        return saved
    causal = (
        "AutoModelForCausalLM" in config.auto_map
        if remote
        else type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, RuntimeError, TypeError, SafetensorError) as error:
        remedy = "Give a model's name on the Hugging Face hub, or a folder written by save_pretrained."
        if "trust_remote_code" in str(error):
            remedy = "It needs its own code: read that, then pass --trust-remote-code (trust_remote_code=True)."
        raise HookscopeError(f"Cannot load {name}: {first_line(error).rstrip('.')}. {remedy}") from error
