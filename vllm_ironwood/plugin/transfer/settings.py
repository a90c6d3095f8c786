"""`--kv-offloading-size` and `--kv-transfer-config`. One connector serves both."""

import ipaddress
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, TypedDict

from pydantic import AfterValidator, Field
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs

from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.plugin.config.validation import find_faults
from vllm_ironwood.specs import GIB

CONNECTOR = "IronwoodConnector"
EXAMPLE = f"""--kv-transfer-config '{{"kv_connector": "{CONNECTOR}", "kv_role": "kv_both"}}'"""
OWN_KEY = "_settings"  # in the connector's extra config, once the flags are merged
MAX_SECONDS = 24 * 3600
BAD_SECONDS = f'"$key" cannot be $value; give a number above 0, and at most {MAX_SECONDS}.'
BAD_HOST = '"host" cannot be $value; give the one IP address at which other servers reach this one.'
BAD_PEERS = '"peers" cannot be $value; list the prefill servers\' networks, such as ["10.0.0.0/8"].'

Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS), BAD_SECONDS]
Network = Annotated[Any, AfterValidator(lambda network: ipaddress.ip_network(str(network), strict=False))]


def _one_address(host: str) -> str:
    if ipaddress.ip_address(host).is_unspecified:
        raise ValueError(host)
    return host


class ExtraConfig(TypedDict, total=False):
    host: Annotated[str, AfterValidator(_one_address), BAD_HOST]
    lease_seconds: Seconds
    timeout_seconds: Seconds
    peers: Annotated[list[Network], Field(min_length=1), BAD_PEERS]


@dataclass(frozen=True)
class ConnectorSettings:
    offload_bytes: int = 0
    sends: bool = False
    receives: bool = False
    recomputes: bool = False  # a prompt that did not arrive; otherwise its request fails
    host: str = "127.0.0.1"  # every listener binds to it, and other servers are told to use it
    port: int = 0  # of the side channel
    lease_seconds: float = 30
    timeout_seconds: float = 60
    peers: Sequence[str] = ()  # the networks that prompts may be collected from; any host if there is none

    @classmethod
    def of(cls, config: VllmConfig) -> "ConnectorSettings":
        transfer = config.kv_transfer_config
        return cls(**transfer.kv_connector_extra_config[OWN_KEY]) if transfer else cls()

    def may_collect_from(self, host: str) -> bool:
        """A name is in no network, since whoever owns it chooses its address."""
        with suppress(ValueError):
            if any(ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False) for network in self.peers):
                return True
        return not self.peers


def register_connector() -> None:
    with suppress(ValueError):  # it is there from an earlier call
        KVConnectorFactory.register_connector(CONNECTOR, "vllm_ironwood.plugin.transfer.connector", CONNECTOR)


def refuse_bad_transfers(args: EngineArgs, refusals: Refusals) -> None:
    if not _needs_merging(args):
        return
    given = args.kv_transfer_config
    if args.nnodes > 1:
        flag = "--kv-transfer-config" if given else "--kv-offloading-size"
        refusals.add(f"Caches move only on a server of one host; remove {flag} or --nnodes.")
    if given and not (args.enable_prefix_caching or args.mm_processor_cache_gb or args.language_model_only):
        refusals.add(
            "With both caches off vLLM numbers images and videos instead of hashing them, so two servers could "
            "confuse them; remove --mm-processor-cache-gb 0 or --no-enable-prefix-caching."
        )
    if args.kv_offloading_size is not None and not 1 <= args.kv_offloading_size * GIB < math.inf:
        refusals.add(f"--kv-offloading-size cannot be {args.kv_offloading_size}; give the GiB of host memory to use.")
    if args.kv_offloading_size is not None and not args.enable_prefix_caching:
        refusals.add("Only cached prefixes are offloaded; remove --no-enable-prefix-caching.")
    if given:
        _refuse_bad_keys(given, refusals)


def choose_connector(args: EngineArgs) -> None:
    """vLLM would answer `--kv-offloading-size` with its own connector, in place of any other."""
    if not _needs_merging(args):
        return
    given = args.kv_transfer_config
    settings = _for_transfers(given) if given else ConnectorSettings()
    settings = replace(settings, offload_bytes=int((args.kv_offloading_size or 0) * GIB))
    merged = given or KVTransferConfig(kv_connector=CONNECTOR, kv_role="kv_both")
    args.kv_transfer_config = replace(merged, kv_connector_extra_config={OWN_KEY: asdict(settings)})
    args.kv_offloading_size = None


def _needs_merging(args: EngineArgs) -> bool:
    given = args.kv_transfer_config
    return OWN_KEY not in given.kv_connector_extra_config if given else args.kv_offloading_size is not None


def _for_transfers(given: KVTransferConfig) -> ConnectorSettings:
    return ConnectorSettings(
        sends=given.is_kv_producer,
        receives=given.is_kv_consumer,
        recomputes=given.kv_load_failure_policy == "recompute",
        port=given.kv_port,
        **given.kv_connector_extra_config,
    )


def _refuse_bad_keys(given: KVTransferConfig, refusals: Refusals) -> None:
    if given.kv_connector != CONNECTOR:
        refusals.add(f"vllm-ironwood cannot use the connector {given.kv_connector}; pass {EXAMPLE}.")
    if not 0 < given.kv_port < 2**16:
        refusals.add(f'"kv_port" cannot be {given.kv_port}; use 1 to 65535.')
    refusals.add(*find_faults(ExtraConfig, given.kv_connector_extra_config, "kv_connector_extra_config"))
    if "peers" in given.kv_connector_extra_config and not given.is_kv_consumer:
        refusals.add('"peers" limits where prompts are collected from, and a kv_producer collects none; remove it.')
