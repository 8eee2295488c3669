"""Train a small top-k autoencoder on a run's tokens, show what its features fire on, and put it into the model.

The run is one of texts that was captured with --tokens all. Its last tenth is kept out of the training.
"""

import argparse

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--layer", type=int, required=True)
parser.add_argument("--features", type=int, default=2048)
parser.add_argument("--k", type=int, default=32, help="how many features fire on a token")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--show", type=int, nargs="+", help="features to show (default: three that fire strongly)")
args = parser.parse_args()


class TopK(nn.Module):
    """Rebuilds a state from the k features that fire most. `sample` sets the centre and the scale."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self.centre, self.scale = sample.mean(0), (sample - sample.mean(0)).square().mean().sqrt()
        self.directions = nn.Parameter(nn.functional.normalize(torch.randn(args.features, sample.shape[1])))
        self.encoder = nn.Linear(sample.shape[1], args.features)
        self.encoder.weight.data = 0.5 * self.directions.detach().clone()

    def encode(self, states: Tensor) -> Tensor:
        return self.encoder((states - self.centre) / self.scale).relu()

    def forward(self, states: Tensor) -> Tensor:
        strengths, features = self.encode(states).topk(args.k)
        rebuilt = nn.functional.embedding_bag(features, self.directions, per_sample_weights=strengths, mode="sum")
        return rebuilt * self.scale + self.centre


acts = hookscope.load(args.run)
if acts.manifest["tokens"] != "all" or len(acts) < 10:
    parser.error("Give a run of ten texts or more that was captured with --tokens all.")
train, held_out = acts.select(slice(-(len(acts) // 10))), acts.select(slice(-(len(acts) // 10), None))
if acts.token_ids is None:
    parser.error("This run has no token ids. Capture it again.")

torch.manual_seed(0)
autoencoder = TopK(next(train.batches(args.layer)))
optimiser = torch.optim.Adam(autoencoder.parameters(), lr=1e-3)
for epoch in range(args.epochs):
    for batch in train.batches(args.layer, size=args.batch_size, seed=epoch):
        optimiser.zero_grad()
        ((autoencoder(batch) - batch) / autoencoder.scale).square().mean().backward()
        optimiser.step()
        autoencoder.directions.data = nn.functional.normalize(autoencoder.directions.data)
autoencoder.requires_grad_(False)

for name, part in ("training", train), ("held-out", held_out):
    sample = next(part.batches(args.layer, size=16384))
    unexplained = (autoencoder(sample) - sample).square().sum() / (sample - sample.mean(0)).square().sum()
    print(f"Variance explained on {name} tokens: {1 - unexplained:.1%}")

# Each feature's five strongest tokens. In order and without skipping, the batches line up with `token_ids`.
is_first = torch.zeros(len(acts.token_ids), dtype=torch.bool).index_fill(0, acts.offsets[:-1], True)
best, places, done = torch.zeros(0, args.features), torch.zeros(0, args.features, dtype=torch.long), 0
for batch in acts.batches(args.layer, shuffle=False, skip_first=0):
    here = torch.arange(done, done := done + len(batch))
    best, chosen = torch.cat([best, autoencoder.encode(batch) * ~is_first[here, None]]).topk(5, dim=0)
    places = torch.cat([places, here[:, None].expand(-1, args.features)]).gather(0, chosen)

about, offsets = acts.manifest["model"], acts.offsets
tokenizer = AutoTokenizer.from_pretrained(about["name"], revision=about["revision"])
for feature in args.show or best[-1].topk(3).indices.tolist():
    print(f"\nFeature {feature} fires most on:")
    for strength, place in zip(best[:, feature].tolist(), places[:, feature].tolist()):
        start = max(place - 8, int(offsets[offsets <= place][-1]))
        before, token = tokenizer.decode(acts.token_ids[start:place]), tokenizer.decode(acts.token_ids[place])
        print(f"{strength:7.1f}  {f'{before}[{token}]'!r}")

# The model predicts each held-out text from its first two tokens. "from-last" leaves the first token's state alone.
model = AutoModelForCausalLM.from_pretrained(about["name"], revision=about["revision"], dtype=torch.float32)
texts = [ids.tolist() for ids in acts.token_ids.split(offsets.diff().tolist())[len(train) :][:100] if len(ids) > 2]


def logprob() -> float:
    scores = hookscope.score(model, [ids[:2] for ids in texts], [ids[2:] for ids in texts])
    return scores.logprob.sum() / sum(map(len, scores.per_token))


plain = logprob()
with hookscope.edit(model, autoencoder, layer=args.layer, tokens="from-last"):
    rebuilt = logprob()
with hookscope.edit(model, autoencoder.centre.expand_as, layer=args.layer, tokens="from-last"):
    erased = logprob()
print(f"\nLog-probability of a token in {len(texts)} held-out texts: {plain:.2f} nats")
print(f"Lost with the autoencoder in layer {args.layer}: {plain - rebuilt:.2f}")
print(f"Lost with the mean state in its place: {plain - erased:.2f}")
