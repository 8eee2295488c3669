"""The names of all that hookscope ever writes into a run. `--overwrite` removes these and nothing else."""

import re

LOCK = re.compile(r"\.lock-\d+")
OWN = re.compile(
    r"""shard-\d{6,}\.safetensors | rows-\d{6,}\.jsonl
      | (study|answers|causal)\.json | (scores|answers|causal)-\d{6,}\.json
      | (drift|answers|causal|conditions|probe|probe-test)\.csv | probe\.png | report\.html
      | probe-.+-.+\.safetensors""",
    re.VERBOSE,
)
ATTRIBUTION = "attribution.json"
ATTRIBUTION_FILES = re.compile(r"attribution(-\d{6,})?\.json|attribution\.csv|report\.html")
