"""Frozen facts: the model, the chip, the deployment. No JAX. The names that several modules use are gathered here."""

from vllm_ironwood.specs.arrays import ITEM_BYTES, LANES, PACKED_ROWS, SUBLANES, ArraySpec, largest_divisor, round_up
from vllm_ironwood.specs.chip import CHIPS, GIB, MIB, ONE_HOST, TPU7X, Chip
from vllm_ironwood.specs.codecs import CODECS, FP8_BITS, Codec, Stage
from vllm_ironwood.specs.config import draft_fault, read_model, read_vision
from vllm_ironwood.specs.declared import as_the_flag_asks
from vllm_ironwood.specs.deployment import Deployment, Precision
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, FP8_CONFIG
from vllm_ironwood.specs.formats import SCALE_BLOCK, UNQUANTISED, VALUES_PER_WORD, Encoding, Form, Format
from vllm_ironwood.specs.kernel_choice import OPERATIONS, KernelChoice, KernelsName, Operation
from vllm_ironwood.specs.layout import Layout, layouts_for
from vllm_ironwood.specs.lora import Adapter, LoraSpec, LowRank
from vllm_ironwood.specs.model import ModelSpec, VisionSpec
from vllm_ironwood.specs.paged_layout import PagedLayout
from vllm_ironwood.specs.quantization import DRAFT, EXPERTS, HEAD, Quantization, is_expert
from vllm_ironwood.specs.recurrent_layout import RecurrentLayout, folded_shape
from vllm_ironwood.specs.sampler import MAX_LOGPROB_TOKEN_IDS, MAX_MARKER_TOKENS, LogprobsMode, ThinkingMarkers
from vllm_ironwood.specs.shards import shard_of
from vllm_ironwood.specs.standard_config import standard_config, text_of
from vllm_ironwood.specs.weight import MatrixSpec, TableSpec, WeightSpec
