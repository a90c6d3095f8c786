"""What our refusals, the API server's shutdown and the bound on grammars rely on in vLLM."""

import asyncio
import inspect
import re
from types import SimpleNamespace

import pytest
from vllm.v1.engine import CheckpointState
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.engine.core_client import AsyncMPClient, BackgroundResources
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.worker.gpu_worker import Worker

from vllm_ironwood.plugin.internals.callers import sleep_level_of_caller
from vllm_ironwood.plugin.worker.training import TrainingWorker
from vllm_ironwood.plugin.worker.unsupported import RefusingWorker


class GuardedScheduler:
    """It has only the members that our scheduler guards, so using any other first is an AttributeError."""

    def finish_requests(self, *_):
        raise NotImplementedError(f"level {sleep_level_of_caller()}")

    set_pause_state = finish_requests
    pause_state = property(finish_requests)


@pytest.mark.parametrize("engine_class", [EngineCore, EngineCoreProc])
@pytest.mark.parametrize(
    ("operation", "arguments", "level"),
    [
        ("sleep", (1, "abort"), 1),
        ("sleep", (2, "keep"), 2),
        ("release_kv_cache_memory", (), 1),
        ("sleep", (0, "abort"), 0),
        ("pause_scheduler", (), 0),
    ],
)
def test_the_engine_reaches_our_guard_before_it_changes_anything(engine_class, operation, arguments, level):
    engine = engine_class.__new__(engine_class)
    before = {"scheduler": GuardedScheduler(), "_checkpoint_state": CheckpointState.RUNNING}
    vars(engine).update(before)
    with pytest.raises(NotImplementedError, match=f"level {level}"):
        getattr(engine, operation)(*arguments)
    assert vars(engine) == before


def test_each_operation_that_we_refuse_is_one_that_vllms_own_worker_has():
    names = {name for name in vars(RefusingWorker) if not name.startswith("_")}
    assert names <= set(dir(Worker))


def test_our_training_calls_take_what_those_of_vllms_own_worker_take():
    ours = {"get_status", "prepare_updates", "check_can_sleep", "check_no_update_is_open"}
    for name in {name for name in vars(TrainingWorker) if not name.startswith("_")} - ours:
        signatures = (
            inspect.signature(getattr(worker, name)).parameters.values() for worker in (TrainingWorker, Worker)
        )
        own, theirs = ([(parameter.name, parameter.default) for parameter in each] for each in signatures)
        assert own == theirs, name


def test_a_shutdown_fails_the_requests_in_progress_though_their_handler_is_cancelled_first():
    """If vLLM left that to the handler, a stream would hang whenever the cancellation came before the engine's end."""

    async def shut_down():
        errors = []
        handler = asyncio.create_task(asyncio.Event().wait())
        processor = SimpleNamespace(propagate_error=errors.append)
        engine = SimpleNamespace(output_handler=handler, output_processor=processor)
        await asyncio.to_thread(AsyncLLM.shutdown, engine)
        await asyncio.wait([handler])
        return errors

    assert [type(error) for error in asyncio.run(shut_down())] == [EngineDeadError]


def test_the_engine_client_knows_the_number_of_api_servers_and_its_socket():
    assert re.search(r"self\.engine_core = EngineCoreClient\.make_async_mp_client", inspect.getsource(AsyncLLM))
    assert "self.client_count = client_count" in inspect.getsource(AsyncMPClient)
    assert "output_socket" in BackgroundResources.__dataclass_fields__
