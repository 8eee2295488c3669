"""The context study: a design of texts, its measurement on a model, and the numbers that come of it."""

DEFAULT_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
