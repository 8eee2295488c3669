"""Tasks, conditions, graders and the context experiment."""

DEFAULT_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
MAX_NEW_TOKENS = 96
# Those options of `extract` that a study passes on.
STUDY_OPTIONS = (
    "layers",
    "dtype",
    "device",
    "revision",
    "trust_remote_code",
    "plan",
    "chunk_tokens",
    "shard_rows",
    "overwrite",
)
