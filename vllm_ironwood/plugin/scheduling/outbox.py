"""What the clients have yet to hear, beside a step's own outputs."""

from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request

ByClient = dict[int, EngineCoreOutputs]


class Outbox:
    def __init__(self) -> None:
        self.kept: list[ByClient] = []
        self._failures: ByClient = {}

    def add_failure(self, request: Request, error: RequestError) -> None:
        report = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR, error=error)
        self._failures.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(report)

    def keep(self, outputs: ByClient) -> None:
        """For the next step to deliver, with its own statistics."""
        for own in outputs.values():
            own.scheduler_stats = None
        self.kept.append(outputs)

    def empty_around(self, step: list[ByClient]) -> list[ByClient]:
        """All outputs, in the order in which they came about."""
        outputs = [*self.kept, *step, self._failures]
        self.kept = []
        self._failures = {}
        return outputs
