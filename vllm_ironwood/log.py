"""vLLM prints only the loggers under its own name."""

import logging

logger = logging.getLogger("vllm.ironwood")
