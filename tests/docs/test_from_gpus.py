"""The page for vLLM's users lists what the plugin refuses: nothing more, and nothing less."""

import re
from typing import get_args

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import LoadFormats

from tests.deploy.routes import serve_parser
from tests.deployments import config_folder
from tests.docs.pages import code_spans, read_page, table_under
from tests.small import small_config
from tests.upstream import honoured
from vllm_ironwood.plugin.config.arguments import adapt_arguments
from vllm_ironwood.plugin.config.flag_support import ENGINE, FRONTEND, NESTED
from vllm_ironwood.specs.codecs import CODECS

PAGE = read_page("from-gpus.md")
ACTIONS = serve_parser()._option_string_actions
HONOURED = {*honoured.ENGINE.split(), *honoured.FRONTEND.split()}
RESTRICTED = {code_spans(flag)[0]: values for flag, values in table_under("Refused values", PAGE)}
# Values that vLLM's parser does not list.
OTHER_VALUES = {"--load-format": get_args(LoadFormats), "--kv-cache-dtype": CODECS}


def fields_in(heading, *, column):
    """vLLM's names for the flags in one column of a table."""
    spans = [span for cells in table_under(heading, PAGE) for span in code_spans(cells[column])]
    return [ACTIONS[span.split()[0]].dest for span in spans]


def offered_by_vllm(flag):
    """An open set of names is only in the help text."""
    action = ACTIONS[flag]
    names = action.choices or re.findall(r"'(\w+)'", str(action.metavar))
    return {name for name in (*names, *OTHER_VALUES.get(flag, ())) if name is not None}


def listed_values(cell):
    values = code_spans(cell)
    if "` to `" in cell:
        lowest, highest = map(int, values)
        return set(map(str, range(lowest, highest + 1)))
    return set(values)


def numbers_near(values):
    numbers = [int(value) for value in values if value.isdigit()]
    return {str(near) for number in numbers for near in (number - 1, number + 1, number // 2, number * 2)}


@pytest.fixture
def accepted(tmp_path):
    folder = config_folder(tmp_path, small_config())

    def is_accepted(flag, value):
        # A speculative method needs a number of tokens, and the other way round.
        drafts = {"--spec-method": "mtp", "--spec-tokens": "1"} if flag.startswith("--spec-") else {}
        given = [f"{name}={setting}" for name, setting in (drafts | {flag: value}).items()]
        given += ["--enable-lora"] * ("lora" in flag)
        try:
            command_line = serve_parser().parse_args(["--model", folder, *given])
            adapt_arguments(AsyncEngineArgs.from_cli_args(command_line), command_line, headless=False)
        except ValueError:
            return False
        return True

    return lambda flag, values: {value for value in values if is_accepted(flag, value)}


def test_the_refused_flags_are_those_of_the_code():
    assert sorted(fields_in("Refused flags", column=1)) == sorted([*ENGINE.why_refused, *FRONTEND.why_refused])


def test_the_refused_keys_are_those_of_the_code():
    listed = [
        (code_spans(flag)[0].removeprefix("--").replace("-", "_"), key)
        for flag, keys, _ in table_under("Refused keys", PAGE)
        for key in code_spans(keys)
    ]
    assert sorted(listed) == sorted((name, key) for name, keys in NESTED.items() for key in keys.why_refused)


def test_the_familiar_flags_are_honoured_and_those_with_no_effect_are_harmless():
    assert set(fields_in("Familiar flags", column=0)) <= HONOURED
    assert set(fields_in("Flags with no effect", column=1)) <= set(ENGINE.harmless_names)


@pytest.mark.parametrize("flag", RESTRICTED)
def test_a_restricted_flag_accepts_exactly_the_listed_values(accepted, flag):
    listed = listed_values(RESTRICTED[flag])
    others = (offered_by_vllm(flag) | numbers_near(listed)) - listed
    assert others
    assert accepted(flag, listed | others) == listed


def test_no_other_flag_refuses_one_of_vllms_choices(accepted):
    flags = {action.option_strings[0] for action in ACTIONS.values() if action.choices and action.dest in HONOURED}
    refused = {
        flag: offered_by_vllm(flag) - accepted(flag, offered_by_vllm(flag)) for flag in flags - RESTRICTED.keys()
    }
    assert refused
    assert not any(refused.values()), refused
