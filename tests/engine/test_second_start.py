import json
import subprocess
import sys

from tests.engine.conftest import ROOMY
from tests.engines import greedy

SCRIPT = """
import json, sys, jax
from tests.engines import Engine, greedy
compiles = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiles.append("backend_compile" in event))
engine = Engine(sys.argv[1], drafts=3, **json.loads(sys.argv[2]))
answer, count = engine.generate(([1, 2, 3], greedy(9)))[0].outputs[0].token_ids, sum(compiles)
jax.jit(lambda: 1)()
print(count, sum(compiles), answer)
"""


def test_a_second_start_with_another_longest_length_compiles_nothing(drafting, checkpoint):
    (first,) = drafting.generate(([1, 2, 3], greedy(9)))
    flags = json.dumps(ROOMY | {"max_model_len": 300, "prefill_context_parallel_size": 2})
    second = subprocess.run(
        [sys.executable, "-c", SCRIPT, checkpoint.folder, flags], stdout=subprocess.PIPE, check=True
    )
    assert second.stdout.decode().splitlines()[-1] == f"0 1 {first.outputs[0].token_ids}"
