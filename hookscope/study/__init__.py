"""The context study: a design of texts, its measurement on a model, and the numbers that come of it."""

from hookscope.core.options import LOADING

DEFAULT_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
# Those options of `extract` that a study passes on.
STUDY_OPTIONS = ("layers", "template_args", *LOADING, "shard_rows", "overwrite")
