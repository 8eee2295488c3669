"""Train a small top-k autoencoder on a run's tokens, save it in SAELens's layout, and put it into the model.

The run is one of texts that was captured with --tokens all. Its last tenth is kept out of the training.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--layer", type=int, required=True)
parser.add_argument("--out", type=Path, default="autoencoder", help="a new folder (default: %(default)s)")
parser.add_argument("--features", type=int, default=2048)
parser.add_argument("--k", type=int, default=32, help="how many features fire on a token")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=256)
args = parser.parse_args()


class TopK(nn.Module):
    """Rebuilds a state from the k features that fire most. `sample` sets the centre and the scale."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self.centre, self.scale = sample.mean(0), (sample - sample.mean(0)).square().mean().sqrt()
        self.directions = nn.Parameter(nn.functional.normalize(torch.randn(args.features, sample.shape[1])))
        self.encoder = nn.Linear(sample.shape[1], args.features)
        self.encoder.weight.data = 0.5 * self.directions.detach().clone()

    def forward(self, states: Tensor) -> Tensor:
        strengths, features = self.encoder((states - self.centre) / self.scale).relu().topk(args.k)
        rebuilt = nn.functional.embedding_bag(features, self.directions, per_sample_weights=strengths, mode="sum")
        return rebuilt * self.scale + self.centre


acts = hookscope.load(args.run)
if acts.manifest["tokens"] != "all" or len(acts) < 10 or acts.token_ids is None:
    parser.error("Give a run of ten texts or more that was captured with --tokens all.")
if args.layer % (acts.manifest["model"]["depth"] + 1) not in acts.sites.get("resid", []):
    parser.error(f"This run has no layer {args.layer} of the stream: {acts}.")
if any(args.out.glob("*")):
    parser.error(f"{args.out} is not empty. Give another folder with --out.")
train, about = acts.select(slice(-(len(acts) // 10))), acts.manifest["model"]

torch.manual_seed(0)
trained = TopK(next(train.batches(args.layer)))
optimiser = torch.optim.Adam(trained.parameters(), lr=1e-3)
for epoch in range(args.epochs):
    for batch in train.batches(args.layer, size=args.batch_size, seed=epoch):
        optimiser.zero_grad()
        ((trained(batch) - batch) / trained.scale).square().mean().backward()
        optimiser.step()
        trained.directions.data = nn.functional.normalize(trained.directions.data)
trained.requires_grad_(False)

# The scale goes into the weights, so that the files need nothing else.
layer = args.layer % (about["depth"] + 1)
weights = {"W_enc": trained.encoder.weight.T, "b_enc": trained.encoder.bias * trained.scale}
weights |= {"W_dec": trained.directions, "b_dec": trained.centre}
hook = f"blocks.{layer - 1}.hook_resid_post" if layer else "blocks.0.hook_resid_pre"
settings = {
    "architecture": "topk",
    "k": args.k,
    "d_in": len(trained.centre),
    "d_sae": args.features,
    "dtype": "float32",
}
metadata = {"hook_name": hook, "model_name": about["name"], "sae_lens_version": "6.0.0"}
args.out.mkdir(parents=True, exist_ok=True)
(args.out / "cfg.json").write_text(json.dumps(settings | {"apply_b_dec_to_input": True, "metadata": metadata}))
(args.out / "sae_weights.safetensors").write_bytes(
    save({name: tensor.contiguous() for name, tensor in weights.items()})
)

sae, model = hookscope.load_autoencoder(args.out), hookscope.load_model(about["name"], revision=about["revision"])
texts = [ids.tolist() for ids in acts.token_ids.split(acts.offsets.diff().tolist())[len(train) :][:100]]
print(f"Saved in {args.out}. Variance explained in the held-out texts:", end=" ")
print(f"{hookscope.read(model, texts, sae).explained_variance:.1%}")
for name, function in ("the autoencoder", sae.reconstruct), ("the mean state", trained.centre.expand_as):
    edit = hookscope.edit(model, function, layer=layer, tokens="after-first")
    lines = hookscope.predict(model, texts, "after-first", versus=edit).frame()
    print(f"Nats lost for each token with {name} in layer {layer}: {(lines.logprob - lines.logprob_versus).mean():.2f}")
