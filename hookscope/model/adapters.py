"""A PEFT adapter's folder: which model it was trained on, and how it goes on top of that."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from hookscope.core.errors import HookscopeError, listing
from hookscope.model.compat import other_apis

SETTINGS = "adapter_config.json"
_CLASSIFYING = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")  # tasks whose head is not a language model's
_HEADS = ("score", "classifier", "qa_outputs")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings: dict[str, Any] = json.loads((folder / SETTINGS).read_bytes())

    def weights_placed_in(self, outline: nn.Module) -> int:
        """Count the weights that belong to a module of this model. Each class of model names its modules otherwise."""
        holders = {name for name, module in outline.named_modules() if list(module.parameters(recurse=False))}
        paths = (name.split(".") for name in self._shapes)
        return sum(any(".".join(path[:n]) in holders for n in range(1, len(path))) for path in paths)

    def resize_embeddings(self, model: Any) -> None:
        """Give the model as many tokens as it had in training, if tokens were added then."""
        embeddings = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is embeddings)
        saved = [self._shapes.get(f"{name}.{weight}") for weight in ("weight", "base_layer.weight")]
        trained = self.settings.get("trainable_token_indices") or self.settings.get("token_indices") or []
        trained = [token for tokens in trained.values() for token in tokens] if isinstance(trained, dict) else trained
        needed = max(embeddings.num_embeddings, max(trained, default=0) + 1)
        count = next((shape[0] for shape in saved if shape), needed)
        if count != embeddings.num_embeddings:
            model.resize_token_embeddings(count, mean_resizing=False)

    def put_on(self, model: nn.Module) -> nn.Module:
        try:
            from peft import PeftModel
        except ImportError:
            raise HookscopeError(f"{self.folder} holds an adapter, which needs PEFT. Run: pip install peft") from None
        self.resize_embeddings(model)
        with other_apis.adapter_reports() as reports:
            adapted = PeftModel.from_pretrained(model, str(self.folder)).eval()
        for report in reports:
            require_whole_adapter(self.folder, adapted, report.unexpected_keys, report.missing_keys)
        return adapted

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        """The shape of each weight, by its name in the base model."""
        if (path := self.folder / "adapter_model.safetensors").exists():
            with safe_open(path, "pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        else:
            weights = torch.load(self.folder / "adapter_model.bin", "meta", weights_only=True)
            shapes = {name: list(weight.shape) for name, weight in weights.items()}
        return {name.removeprefix("base_model.model."): shape for name, shape in shapes.items()}


def require_whole_adapter(name: str | Path, model: Any, unexpected: list[str], missing: list[str]) -> None:
    """PEFT and transformers go on without such weights, and would give other states under the adapter's name."""
    # PEFT stores a resized module twice, and a classifier's head comes after all states.
    classifies = any(config.task_type in _CLASSIFYING for config in model.peft_config.values())
    spare = {"modules_to_save", *(_HEADS if classifies else ())}
    if (left_over := [key for key in unexpected if spare.isdisjoint(key.split("."))]) or missing:
        what = "has weights that find no module" if left_over else "lacks weights that its config names"
        raise HookscopeError(
            f"The adapter in {name} {what} ({listing(sorted(left_over or missing), 2)}). Check that its base model is "
            "the one that it was trained on, or load both yourself and pass the model."
        )
