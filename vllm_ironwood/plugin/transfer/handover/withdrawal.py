"""Offers that a prefill server can take back, when its caches are about to go."""

from vllm_ironwood.plugin.transfer.handover.offers import Offers
from vllm_ironwood.plugin.transfer.metrics import NOT_SENT
from vllm_ironwood.plugin.transfer.orders import Lost

WITHDRAWN = "A prompt was not handed over, because the server updates its weights or goes to sleep."


class WithdrawableOffers(Offers):
    def withdraw(self) -> None:
        with self._lock:
            while self._leases:
                self._leases.pop().outcome.set_exception(Lost(NOT_SENT, WITHDRAWN))
