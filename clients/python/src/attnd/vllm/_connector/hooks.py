"""vLLM's connector interface. It builds this class once in the scheduler, and once in each worker."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from . import identity
from .plan import Plan
from .refusals import check_engine
from .scheduler import Scheduler
from .settings import Settings
from .store import Blocks, Shard
from .worker import Worker


@dataclass
class _Handshake(base.KVConnectorHandshakeMetadata):
    shard: Shard


@dataclass
class _Metadata(base.KVConnectorMetadata):
    plan: Plan


class AttndConnector(base.KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_engine(vllm_config, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        transfer.kv_load_failure_policy = (
            "recompute"  # the scheduler reads it next; the default fails requests
        )
        self._group = kv_cache_config.kv_cache_groups[0]
        self._settings = Settings.read(
            transfer.kv_connector_extra_config, vllm_config.parallel_config.tensor_parallel_size
        )
        self._scheduler = Scheduler(
            self._settings, self._group.block_size, transfer.is_kv_consumer, transfer.is_kv_producer
        )
        self._worker: Worker | None = None
        self._plan = Plan()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    def shutdown(self) -> None:
        self._scheduler.close()
        self.unregister_kv_caches()

    # ---- In the scheduler ----

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Handshake]) -> None:
        self._scheduler.connect([handshake.shard for handshake in metadata.values()])

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count = self._scheduler.count_loadable(request, num_computed_tokens)
        return count, bool(count)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        return _Metadata(self._scheduler.plan(scheduler_output))

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.forget(request.request_id)
        return False, None

    def reset_cache(self) -> bool:
        self._scheduler.forget_all()
        return True

    # ---- In a worker ----

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self.unregister_kv_caches()
        config, rank = self._vllm_config, get_tensor_model_parallel_rank()
        modules = config.compilation_config.static_forward_context
        layers, layout = {}, []
        for name, spec in sorted(self._group.kv_cache_specs.items()):
            layer = kv_caches[name]  # [kernel blocks, heads, tokens, K and V]
            layer = layer.view(-1, spec.num_states // layer.shape[2], *layer.shape[1:])
            layers[layer.data_ptr()] = layer  # some layers use another's KV
            layout.append((name, modules[name].get_attn_backend().get_name(), layer.dtype, layer.shape[1:]))
        self._blocks = Blocks(list(layers.values()))
        share = rank, config.parallel_config.tensor_parallel_size
        self._shard = Shard(
            self._settings.address[rank],
            self._group.block_size,
            self._blocks.block_bytes,
            identity.digest(config, self._settings.identity, (share, layout)),
        )
        self.restore_kv_caches()

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def restore_kv_caches(self) -> None:
        self._worker = self._worker or Worker(self._shard, self._settings, self._blocks)

    def on_kv_cache_ready(self) -> None:
        if self._worker:
            self._worker.connect()

    def get_handshake_metadata(self) -> _Handshake:
        return _Handshake(self._shard)

    def handle_preemptions(self, kv_connector_metadata: _Metadata) -> None:
        """vLLM calls this first in every step."""
        self._plan = kv_connector_metadata.plan
        if self._worker:
            self._worker.begin_step(self._plan)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        if self._worker:
            self._worker.start_loads(self._plan)

    def wait_for_save(self) -> None:
        """vLLM calls this once the step has been launched, with its drafter."""
        if self._worker:
            self._worker.start_saves(self._plan)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.take_ended_loads(self._plan.is_idle) if self._worker else {}
        failed = {name for name, has_succeeded in ended.items() if not has_succeeded}
        return base.KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only when all of its layers have been loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved together, after the step."""
