"""Stand-in chat endpoints that count a word as a token and keep a prefix cache, and pilot files that name them."""

import contextlib
import json
import re
import select
import threading
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from tests.stand_in_server import Handler, stand_in


def recall(body):
    """Answer a generated question rightly."""
    text = str(body["messages"][-1]["content"])
    asked = re.search(r"What does (\w+) (\w+)\?$", text)
    return re.search(rf"{asked[1]} {asked[2]}s \w+\.", text)[0] if asked else "Noted."


def of_two_engines(name, count, labels=""):
    """As under data parallelism."""
    return [f'vllm:{name}_total{{engine="{n}"{labels}}} {count * share}' for n, share in enumerate((0.25, 0.75))]


def older_vllm_counters(queried, hit):
    """Every token that was not a hit began a KV transfer, which failed."""
    yield from of_two_engines("prefix_cache_queries", queried)
    yield from of_two_engines("prefix_cache_hits", hit)
    yield from of_two_engines("external_prefix_cache_hits", queried - hit)


def vllm_counters(queried, hit):
    """Half of the hits came by transfers. The other transfers failed, so their prompts were looked up twice."""
    yield from older_vllm_counters(2 * queried - hit, hit / 2)
    sources = {"local_compute": queried - hit, "local_cache_hit": hit / 2, "external_kv_transfer": hit / 2}
    yield from by_source(sources, cached=hit)


def decode_server_counters(queried, hit):
    """This plugin's. Every token came by transfer, and the hits are the prefill server's."""
    yield from by_source({"local_compute": 0, "local_cache_hit": 0, "external_kv_transfer": queried}, cached=hit)


def stock_decode_server_counters(queried, _):
    yield from decode_server_counters(queried, queried)


def by_source(sources, *, cached):
    yield from of_two_engines("prompt_tokens_cached", cached)
    for source, count in sources.items():
        yield from of_two_engines("prompt_tokens_by_source", count, f',source="{source}"')


def sglang_counters(queried, hit):
    """A source of hits has no line until its first."""
    yield from ("# TYPE sglang:prompt_tokens_total counter", f'sglang:prompt_tokens_total{{model_name="m"}} {queried}')
    yield "# TYPE sglang:cached_tokens_total counter"
    if hit:
        yield from (f'sglang:cached_tokens_total{{cache_source="{one}"}} {hit / 2}' for one in ("device", "host"))


@dataclass
class Served:
    """What a test may change while the server runs, and what the server has seen."""

    answer: object = recall  # None is HTTP 500
    key: str | None = None
    longest: int = 10_000
    with_usage: bool = True
    cut: int = 0  # the number of a request whose stream closes early
    stalled: dict = field(default_factory=dict)  # by a request's number, the chunks after which its stream falls silent
    counters: object = vllm_counters  # None is HTTP 404
    url: str = ""
    bodies: list = field(default_factory=list)
    keys_seen: set = field(default_factory=set)
    prompts: list = field(default_factory=list)
    hits: list = field(default_factory=list)
    lock: object = field(default_factory=threading.Lock)


class ChatHandler(Handler):
    served: Served

    def do_GET(self):
        if self.path != "/metrics" or not self.served.counters:
            return super().do_GET()
        lines = self.served.counters(sum(map(len, self.served.prompts)), sum(self.served.hits))
        self.reply("".join(f"{line}\n" for line in lines), "text/plain")

    def do_POST(self):
        served = self.served
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        served.keys_seen.add(self.headers["Authorization"])
        words = " ".join(str(message["content"]) for message in body["messages"]).split()
        if len(words) > served.longest:
            return self.send_error(400, explain=f"The context holds {served.longest} tokens")
        with served.lock:
            served.bodies.append(body)
            whole = served.with_usage and len(served.bodies) != served.cut
            stall = served.stalled.get(len(served.bodies))
            if (text := served.answer(body)) is None:
                return self.send_error(500, f"Broken for {self.headers['Authorization']}")
            served.hits.append(max((sum(takewhile(bool, map(eq, words, old))) for old in served.prompts), default=0))
            served.prompts.append(words)
        pieces = re.findall(r"\s*\S+", text)
        if body.get("ignore_eos"):
            pieces = [" on"] * body["max_completion_tokens"]
        chunks = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
        chunks += [{"usage": {"prompt_tokens": len(words), "completion_tokens": len(pieces)}}] * whole
        with contextlib.suppress(ConnectionError):  # the first check hangs up early
            self.reply("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks[:stall]), "text/event-stream")
            if stall is not None:  # until the client hangs up; one that never does fails its test
                select.select([self.connection], [], [], 60)


@contextlib.contextmanager
def serving(**settings):
    served = Served(**settings)
    with stand_in(key=served.key, handler=type("Own", (ChatHandler,), {"served": served})) as (served.url, _):
        yield served


def endpoint(name, url="http://127.0.0.1:1", **settings):
    price = {"conservative": 12, "optimistic": 6}
    return {"name": name, "url": url, "model": "stand-in", "chips": 4, "precision": "fp8", "price": price} | settings


def pilot_settings(*endpoints, **settings):
    return {
        "workload": {"kind": "fixed", "input_tokens": 40, "output_tokens": 5, "rounds": 3},
        "concurrency": [1, 2],
        "goals": {"end_to_end_seconds": 3600},
        "endpoints": list(endpoints) or [endpoint("old"), endpoint("new")],
    } | settings


def write_pilot(folder, *endpoints, **settings):
    """With two questions and, since the load tool is slow, one repeat. JSON is YAML too."""
    questions = [
        {"prompt": "Ben drinks tea. What does Ben drink?", "expected": "tea"},
        {"prompt": "Zoe keeps goats. What does Zoe keep?", "expected": "goats"},
    ]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    path = folder / "pilot.yaml"
    usual = {"quality": {"path": "questions.jsonl"}, "repeats": 1}
    path.write_text(json.dumps(pilot_settings(*endpoints, **usual | settings)))
    return path
