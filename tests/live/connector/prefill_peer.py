"""A prefill/decode connector's side of the contract, without the network: it takes three steps to receive a request's
prompt, and holds every finished request's blocks for a step while it "sends" them."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


@dataclass
class Done(KVConnectorMetadata):
    sent: set
    received: set


class PrefillPeer(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.sending, self.steps_left = set(), {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        remote = bool(request.kv_transfer_params)
        return (request.num_tokens // 16 * 16 - num_computed_tokens if remote else 0), remote

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.steps_left[request.request_id] = 3

    def request_finished(self, request, block_ids):
        self.sending.add(request.request_id)
        return True, None

    def build_connector_meta(self, scheduler_output):
        self.steps_left = {name: left - 1 for name, left in self.steps_left.items() if left}
        sent, self.sending = self.sending, set()
        return Done(sent, {name for name, left in self.steps_left.items() if not left})

    def get_finished(self, finished_req_ids):
        return self._connector_metadata.sent, self._connector_metadata.received

    def _nothing(self, *arguments, **options):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
