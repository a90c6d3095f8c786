"""Parses the command line. A command imports what it needs when it runs, so that --help and --version are quick."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from vllm_ironwood.cli.plan_flags import add_plan_flags
from vllm_ironwood.specs import ONE_HOST


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, serve_flags = parser.parse_known_args(argv)
    os.environ.update(VLLM_PLUGINS="ironwood", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    if args.command != "doctor":
        # The others need no TPU, and may neither hold one that a server is using nor ask a metadata server for it.
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    if args.command != "demo":
        os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"  # standard output is for the report
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's name for something may not suit the locale
    try:
        if args.command == "compile":
            from vllm_ironwood.cli.compile import compile_deployment

            compile_deployment(
                args.model, serve_flags, topology=args.topology, only=args.only, out=args.out, as_json=args.json
            )
        elif serve_flags:
            parser.error(f"unrecognized arguments: {' '.join(serve_flags)}")
        elif args.command == "doctor":
            from vllm_ironwood.cli.doctor import run_doctor

            return 0 if run_doctor(path=args.report, as_json=args.json) else 1
        elif args.command == "plan":
            from vllm_ironwood.cli.plan import run_plan

            run_plan(args)
        elif args.command == "pilot":
            from vllm_ironwood.cli.pilot import run_pilot

            return run_pilot(args.file, out=args.out, print_json=args.json)
        else:
            from vllm_ironwood.cli.demo import run_demo

            run_demo()
    except (ValueError, OSError) as error:
        from vllm_ironwood.plugin.config.refusals import message_of

        print(f"ironwood {args.command}: {message_of(error)}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:  # without an extra, only the kernels are installed
        print(f"ironwood {args.command}: {error}; run pip install -c constraints.txt '.[server]'", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ironwood", description="Tools for serving Qwen3.5 on TPU v7x with vLLM.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('vllm-ironwood')}")
    commands = parser.add_subparsers(dest="command", required=True)
    compiler = commands.add_parser(
        "compile",
        help="compile a deployment's programs for a TPU, without one",
        description="Compile the programs that `vllm serve MODEL FLAGS` would run, and check that they fit.",
        usage="ironwood compile MODEL [vllm serve flags] [--topology TOPOLOGY] [--only PROGRAM] [--out DIR] [--json]",
        allow_abbrev=False,
    )
    compiler.add_argument("model", metavar="MODEL", help="a folder or a hub name; its config.json is enough")
    compiler.add_argument("--topology", default=ONE_HOST, help="default: %(default)s, which is one host")
    compiler.add_argument("--only", metavar="PROGRAM", help="compile just this program, such as forward_1024")
    compiler.add_argument("--out", metavar="DIR", type=Path, help='keep the programs, for {"compile_cache": DIR}')
    commands.add_parser("demo", help="serve a small model on 8 simulated devices and chat with it")
    doctor = commands.add_parser(
        "doctor",
        help="run every kernel against its reference, and write a report",
        description="Check and time every kernel on this host's TPU. Without one, check them in JAX's interpreter.",
    )
    doctor.add_argument(
        "--report", metavar="FILE", type=Path, default="ironwood-doctor.md", help="in Markdown; default: %(default)s"
    )
    plan = commands.add_parser(
        "plan",
        help="show what fits, and project speed and cost, with no TPU and no weights",
        description="For each layout and precision: memory, the most requests, and projected speed and cost.",
    )
    add_plan_flags(plan)
    pilot = commands.add_parser(
        "pilot",
        help="compare running endpoints under one workload, and give a verdict",
        description="Load each endpoint in FILE, and compare latency, quality and cost. Run it again to resume.",
        epilog="Exit codes: 0 go under both prices, 3 under only one, 4 under neither, 5 too close to call; "
        "1 an error, 130 interrupted.",
    )
    pilot.add_argument("file", metavar="FILE", type=Path, help="YAML or TOML; examples/pilot.yaml shows one")
    pilot.add_argument("--out", metavar="DIR", type=Path, help="for runs and reports; default: FILE's stem + -results")
    for command in (compiler, doctor, pilot):
        command.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser
