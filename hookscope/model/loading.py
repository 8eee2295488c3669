"""Open a model: its shape and tokenizer at once, its weights only when the input has passed."""

import logging
import struct
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from torch import nn

from hookscope.core.errors import DeviceFull, HookscopeError, OutOfStep, first_line, listing
from hookscope.core.hashing import value_hash
from hookscope.core.memory import format_bytes
from hookscope.core.options import Options
from hookscope.model import adapters, fingerprints, quantisers, streaming
from hookscope.model.blocks import Stack, find_stack
from hookscope.model.compat import foreign_code, torch_api, transformers_api
from hookscope.model.spec import ModelSpec, named_special_ids
from hookscope.model.split import Team, split_settings, team_of
from hookscope.model.tokenizers import special_ids, tokenizer_of

Model = nn.Module | str | Path
_tokenizers: weakref.WeakKeyDictionary[nn.Module, dict[tuple, Any]] = weakref.WeakKeyDictionary()


class Origin(NamedTuple):
    """What `load_model` knew of a model, and its config does not say."""

    name: str  # as it was given, so that of an adapter or a GGUF file too
    hub: dict[str, Any]
    tokenizer: Any


_origins: weakref.WeakKeyDictionary[nn.Module, Origin] = weakref.WeakKeyDictionary()  # by a model's first block


class ModelSource:
    """A loaded model, a hub name or a folder. `outline` has the model's structure, maybe without weights."""

    def __init__(self, model: Model, tokenizer: Any, options: Options) -> None:
        self._processor = tokenizer if hasattr(tokenizer, "image_processor") else None
        self.options, self._tokenizer = options, tokenizer_of(tokenizer) if self._processor else tokenizer
        self._hub: dict[str, Any] = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
        self._name: str | None = None  # of the checkpoint
        self._adapter: adapters.Adapter | None = None  # which goes on top of it
        self._gguf: Path | None = None  # a file that holds config, tokenizer and weights
        if isinstance(model, str | Path):
            self.outline = find_stack(self._open(model), options.blocks)
        else:
            for name in ("dtype", "device", "revision", "stream_weights", "tensor_parallel"):
                if getattr(options, name):
                    raise HookscopeError(f"{name}= applies to loading. Pass a name or folder, or leave it out.")
            self.outline = find_stack(model, options.blocks)
        self._origin = _origins.get(self.outline.blocks[0])
        if self._origin:
            self._hub = self._origin.hub | ({"trust_remote_code": True} if options.trust_remote_code else {})
        self.spec = ModelSpec.of(self.outline)

    @property
    def came_loaded(self) -> bool:
        return self._name is None

    @cached_property
    def team(self) -> Team:
        """A model that is to be split is loaded for this, by all processes at once."""
        return team_of(self.stack if self._is_to_be_split else self.outline)

    @property
    def _is_to_be_split(self) -> bool:
        return (self.options.tensor_parallel or 1) > 1

    def _open(self, model: str | Path) -> nn.Module:
        path = Path(model).expanduser()
        self._name = str(path) if path.exists() or isinstance(model, Path) else model
        self._device = _checked_device(self.options.device)
        if path.suffix.lower() == ".gguf":
            self._gguf, self._name, self._hub["gguf_file"] = path, str(path.parent), path.name
            _check_gguf(path, self.options)
        with _explained(self._gguf or self._name):
            if (path / adapters.SETTINGS).is_file():
                self._adapter = adapters.Adapter(path)
                if not (path / "config.json").exists():
                    self._name = self._adapter.settings["base_model_name_or_path"]
                    self._hub["revision"] = self.options.revision or self._adapter.settings.get("revision")
            self._class, outline = self._outline(transformers.AutoConfig.from_pretrained(self._name, **self._hub))
            if (Path(self._name) / "generation_config.json").is_file():  # no hash of a folder covers its end tokens
                outline.generation_config = transformers.GenerationConfig.from_pretrained(self._name)
            return outline

    def _outline(self, config: Any) -> tuple[Any, Any]:
        """The class to load, and its model without weights. For an adapter it is the class that it was trained on."""
        classes = [_model_class(config)]
        if self._adapter and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            classes += [transformers.AutoModelForCausalLM, transformers.AutoModel]
        with torch.device("meta"):
            outlines = [
                transformers_api.build_from_config(one, config, self.options.trust_remote_code) for one in classes
            ]
            best = int(np.argmax(list(map(self._adapter.weights_placed_in, outlines)))) if self._adapter else 0
            outline: Any = outlines[best]
            if self._adapter:
                self._adapter.resize_embeddings(outline)
        outline.config.name_or_path = config.name_or_path  # which the config of a text decoder lacks
        return classes[best], outline

    @cached_property
    def tokenizer(self) -> Any:
        if self._tokenizer is not None and not isinstance(self._tokenizer, str | Path):
            return self._tokenizer
        if not self._tokenizer and self._origin and self._origin.tokenizer is not None:
            return self._origin.tokenizer
        name, hub = self._tokenizer, {}
        if not name and self._adapter and (self._adapter.folder / "tokenizer_config.json").exists():
            name = self._adapter.folder
        if not name:
            name, hub = transformers_api.name_or_path(getattr(self.outline.model, "config", None)), self._hub
        if not name:
            raise HookscopeError("Text needs a tokenizer, and this model names none. Pass tokenizer=, or token ids.")
        with _explained(f"the tokenizer of {name}"):
            tokenizer = self._looked_up(transformers.AutoTokenizer, name, hub)
        added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else ()
        if len(tokenizer) <= len(added) + 1:  # transformers makes an empty one without files
            raise HookscopeError(f"{name} has no tokenizer files. Save the tokenizer beside the model, or pass ids.")
        return tokenizer

    def _looked_up(self, kind: Any, name: str | Path, hub: dict[str, Any]) -> Any:
        """Load a tokenizer or a processor, once for as long as the model lives and a folder's files stay the same."""
        files = [(path.name, path.stat().st_mtime_ns) for path in Path(name).glob("*") if path.is_file()]
        known, key = _tokenizers.setdefault(self.outline.model, {}), (kind, name, *hub.items(), *sorted(files))
        if key not in known:
            known[key] = kind.from_pretrained(name, **hub)
        return known[key]

    @property
    def image_token(self) -> int | None:
        """None for a model that does not see."""
        config = getattr(self.outline.model, "config", None)
        known = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
        return next((token for token in known if token is not None), None) if hasattr(config, "vision_config") else None

    @cached_property
    def processor(self) -> Any:
        if self._processor is not None:
            return self._processor
        named = isinstance(self._tokenizer, str | Path)
        name = self._tokenizer if named else transformers_api.name_or_path(getattr(self.outline.model, "config", None))
        if not name:
            raise HookscopeError("Images need a processor, and this model names none. Pass it as tokenizer=.")
        try:
            found = self._looked_up(transformers.AutoProcessor, name, {} if named else self._hub)
        except (ImportError, OSError, ValueError) as error:
            remedy = (
                "Run: pip install 'hookscope[images]'" if isinstance(error, ImportError) else "Pass it as tokenizer=."
            )
            raise HookscopeError(f"Cannot load the processor of {name} ({first_line(error)}). {remedy}") from error
        if not hasattr(found, "image_processor"):
            raise HookscopeError(f"{name} has no processor for images. Pass one as tokenizer=.")
        return found

    @property
    def tokenizer_at_hand(self) -> Any:
        """One that came with the call or has been loaded for it, else None."""
        return vars(self).get("tokenizer") if self._tokenizer is None else self.tokenizer

    @property
    def known_special_ids(self) -> list[int]:
        """Those that the config names, and those of the tokenizer if one is at hand. None is loaded for this."""
        tokenizer = vars(self).get("tokenizer", self._tokenizer)
        own = special_ids(tokenizer) if hasattr(tokenizer, "all_special_ids") else ()
        return sorted({*named_special_ids(self.outline.config), *own})

    @cached_property
    def stack(self) -> Stack:
        """The model with its weights."""
        if self._name is None:
            return self.outline
        options = self.options
        quantised = getattr(getattr(self.outline.model, "config", None), "quantization_config", None)
        dtype = loading_dtype(options, bool(quantised))
        extra: dict[str, Any] = {"dtype": dtype if dtype == "auto" else getattr(torch, dtype)}
        extra["use_kernels"] = False  # transformers would swap in code from the hub, which may lack a backward pass
        if getattr(self.outline.config, "attn_logit_softcapping", None):
            extra["attn_implementation"] = "eager"  # the only one that caps everywhere
        spill = None
        if self._is_to_be_split:
            if options.stream_weights:
                raise HookscopeError("A model is either streamed or split. Leave out --stream-weights.")
            extra |= split_settings(options.tensor_parallel or 1)
        elif options.stream_weights or self._device != "cpu":
            spill = tempfile.TemporaryDirectory(prefix="hookscope-")  # for weights that loading has to convert
            extra |= {"offload_folder": spill.name, "device_map": self._device}
        if options.stream_weights:
            streaming.check_room(self.outline, dtype)
            extra["device_map"] = streaming.device_map(self.outline, self._device)
        with (
            _explained(self._gguf or self._name, self._is_to_be_split),
            transformers_api.checkpoints_unmapped() if options.stream_weights else nullcontext(),
            torch.device("cpu"),  # transformers would take torch's default device for the one that is asked for
        ):
            model, report = self._class.from_pretrained(self._name, output_loading_info=True, **self._hub, **extra)
        if spill:
            weakref.finalize(model, spill.cleanup)
        if options.stream_weights:
            streaming.release_after_blocks(find_stack(model, options.blocks))
        _log_placement(model)
        if transformers_api.has_loaded_adapter(model):  # one that lies beside its base
            adapters.require_whole_adapter(self._name, model, report["unexpected_keys"], report["missing_keys"])
        _guard_missing_weights(find_stack(model, options.blocks), sorted(report["missing_keys"]), self._name)
        if self._adapter and str(self._adapter.folder) != self._name:
            with _explained(self._adapter.folder):
                model = self._adapter.put_on(model)
        return find_stack(model, options.blocks)

    def remember(self, name: str | Path) -> None:
        """Load the model, and note its name and tokenizer for the calls that will get it."""
        tokenizer = None
        with suppress(HookscopeError):  # a call that needs one will say what is wrong
            tokenizer = self.tokenizer
        path = Path(name).expanduser()
        _origins[self.stack.blocks[0]] = Origin(str(path.resolve() if path.exists() else name), self._hub, tokenizer)

    def release(self) -> None:
        """Let go of the weights that were loaded here."""
        for name in "stack", "team":
            vars(self).pop(name, None)

    @cached_property
    def about(self) -> dict[str, Any]:
        """The model as a manifest names it: by its commit on the hub, or by hashes that are quick to take."""
        if self._name is None:
            quantisers.settle(self.outline)
        about = fingerprints.describe(self.outline)
        if self._gguf:
            about |= {"name": str(self._gguf), "weights_sha256": fingerprints.sampled_folder_digest(self._gguf)}
        elif self._name is None:
            about["weights_sha256"] = fingerprints.sampled_weights_digest(self.outline.model)
            about["settings_sha256"] = fingerprints.settings_digest(self.outline)
        elif Path(self._name).is_dir():
            about["weights_sha256"] = fingerprints.sampled_folder_digest(Path(self._name))
        else:
            config = transformers.utils.cached_file(self._name, "config.json", revision=self._hub["revision"])
            about["revision"] = Path(config).parent.name
        if self._adapter:
            about["adapter"] = str(self._adapter.folder)
            about["adapter_sha256"] = fingerprints.sampled_folder_digest(self._adapter.folder)
        return about

    @property
    def architecture(self) -> dict[str, Any]:
        """What is known of the model before its weights are loaded, to compare with a probe's."""
        return fingerprints.describe(self.outline)

    @property
    def identity(self) -> dict[str, Any]:
        """To compare with a run's or a probe's. It loads the weights."""
        dtype = str(next(self.stack.blocks[0].parameters()).dtype).removeprefix("torch.")
        with_settings = {"settings_sha256": None} if self.came_loaded else {}  # a caller's hooks count as edits do
        return self.about | with_settings | fingerprints.identifying(self.stack) | {"dtype": dtype}

    @cached_property
    def exact_about(self) -> dict[str, Any]:
        """With a hash of every weight that no commit vouches for. A run that can be resumed needs that."""
        if self._name is None:
            quantisers.settle(self.outline)  # a first pass may repack the weights, and remove a hook
            hooks = foreign_code.foreign_hooks(self.outline.model)
            hashes = {"weights_xxh3": fingerprints.weights_digest(self.outline.model)}
            return self.about | hashes | ({"hooks_xxh3": value_hash(hooks)} if hooks else {})
        folders = [self._gguf or Path(self._name), *([self._adapter.folder] if self._adapter else [])]
        folders = [folder for folder in folders if folder.exists()]
        return self.about | ({"weights_xxh3": fingerprints.folder_digest(*folders)} if folders else {})


def loaded_name(stack: Stack) -> str:
    """The name or folder that would load this model again. It is empty for a model that was built in memory."""
    origin = _origins.get(stack.blocks[0])
    return origin.name if origin else transformers_api.name_or_path(getattr(stack.model, "config", None))


def loading_dtype(options: Options, quantised: bool = False) -> str:
    """That a checkpoint's weights get; "auto" for its own."""
    widened = options.small_effects or _checked_device(options.device) == "cpu"
    return options.dtype or ("float32" if widened and not quantised else "auto")


def _log_placement(model: Any) -> None:
    """Say where the weights are, unless all are on the CPU. The command line shows that in its summary."""
    places, sizes = getattr(model, "hf_device_map", None) or {}, Counter[str]()
    for weight_name, weight in model.named_parameters():
        homes = (place for module, place in places.items() if f"{weight_name}.".startswith(f"{module}.".lstrip(".")))
        sizes[str(next(homes, "disk") if weight.is_meta else weight.device)] += weight.nbytes
    if set(sizes) != {"cpu"}:
        where = ", ".join(f"{format_bytes(size)} on {place}" for place, size in sizes.items())
        logging.getLogger("hookscope.weights").info(where)


def _guard_missing_weights(stack: Stack, missing: list[str], name: str) -> None:
    """transformers fills in random weights. Outside the blocks that matters only if their module comes to run."""

    def refuse(keys: list[str], *_: Any) -> None:
        raise HookscopeError(f"{name} lacks weights that its config names ({listing(keys, 3)}). Check it.")

    if in_blocks := [key for key in missing if stack.layer_of(key)]:
        refuse(in_blocks)
    for key in missing:
        stack.model.get_submodule(key.rpartition(".")[0]).register_forward_pre_hook(partial(refuse, [key]))


def _check_gguf(path: Path, options: Options) -> None:
    if not path.is_file():
        raise HookscopeError(f"There is no file {path}. Download the GGUF file, and give its path.")
    if options.stream_weights:
        raise HookscopeError(f"The weights of a GGUF file cannot be streamed. Load {path} without --stream-weights.")


def _checked_device(device: Any) -> str:
    if device in (None, "auto"):
        return "auto" if torch.accelerator.is_available() else "cpu"
    try:
        return str(torch.empty(1, device=device).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise HookscopeError(f"Cannot use the device {device!r} ({first_line(error)}). Try cpu.") from None


def _model_class(config: Any) -> Any:
    remote = getattr(config, "auto_map", None) and not type(config).__module__.startswith("transformers.")
    if remote:
        causal = "AutoModelForCausalLM" in config.auto_map
    elif saved := getattr(transformers, (config.architectures or [""])[0], None):
        return saved
    else:
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


@contextmanager
def _explained(name: str | Path, is_split: bool = False) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, RuntimeError, TypeError, SafetensorError, struct.error) as error:
        if torch_api.is_out_of_memory(error):
            raise (OutOfStep if is_split else DeviceFull)(
                f"Cannot load {name}: the device ran out of memory. Use --stream-weights (stream_weights=True) or a "
                "smaller --dtype, or give it more devices: without --device it is spread over all."
            ) from error
        remedy = "Give a model's name on the Hugging Face hub, or a folder written by save_pretrained."
        if "trust_remote_code" in str(error):
            remedy = "It needs its own code: read that, then pass --trust-remote-code (trust_remote_code=True)."
        elif isinstance(error, ImportError):
            remedy = "Install the package that it needs."
        elif Path(name).suffix.lower() == ".gguf":
            remedy = "Download the file again or, if transformers cannot read it, give the model that it was made from."
        elif "gguf" in Path(name).name.lower() or any(Path(name).glob("*.gguf")):
            remedy = "For a GGUF model, give the path of the .gguf file itself, on this machine."
        raise HookscopeError(f"Cannot load {name}: {first_line(error).rstrip('.')}. {remedy}") from error
