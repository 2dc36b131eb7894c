"""Adapters from transformers, vLLM and SGLang to `dgjit.nn`. Importing this package imports no engine."""
