"""What the grammars that we write let through, judged by the jsonschema package."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from forerun import ForerunError
from forerun.chat.answers.answer_format import AnswerFormat
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.grammars.grammar_writer import GrammarWriter
from forerun.runtime.model import Model


@pytest.fixture(scope="module")
def allows(tiny):
    core = Model.open(tiny).tokenizer.core
    tokenizer = LLTokenizer(core.to_str(), 258, [257])

    def compiled(tools=(), **form):
        writer = GrammarWriter(AnswerFormat(), Constraint(**form), ["<|im_start|>", "<|im_end|>"])
        start = LLMatcher(tokenizer, writer.write(tools).text, log_level=0)
        assert not start.is_error(), start.get_error()

        def test(text):
            matcher = start.deep_copy()
            for token in tokenizer.greedy_tokenize(text):
                if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                    return False
                matcher.consume_token(token)
            return matcher.is_accepting()

        return test

    return compiled


@given(
    low=st.integers(-8, 8).map(lambda quarters: quarters / 4),
    width=st.sampled_from([0.001, 0.25, 0.5, 1, 2.75]),
    names=st.tuples(
        st.sampled_from(["minimum", "exclusiveMinimum"]),
        st.sampled_from(["maximum", "exclusiveMaximum"]),
    ),
)
def test_no_number_is_out_of_bounds(allows, low, width, names):
    high = round(low + width, 3)
    schema = {"type": "number", names[0]: low, names[1]: high}
    test, validator = allows(schema=schema), jsonschema.Draft202012Validator(schema)
    edges = [form % bound for bound in (low, high) for form in ("%d", "%g", "%.1f", "%.3f")]
    assert all(validator.is_valid(json.loads(text)) for text in [*edges, "0", "-0"] if test(text))
    assert test(str(round(low + width / 2, 4)))


def test_long_integers_are_exact_or_refused(allows):
    assert allows(schema={"const": 2**53})(str(2**53))
    assert not allows(schema={"type": "integer", "minimum": 2**53 + 1})(str(2**53))
    for schema in ({"const": 2**53 + 1}, {"enum": [1, {"id": [1234567890123456789]}]}):
        with pytest.raises(ForerunError, match="too many digits"):
            allows(schema=schema)


@pytest.mark.parametrize(
    ("schema", "text", "keyword"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(2**62), "maximum"),
        ({"type": "number", "maximum": 3.4e38}, "1.5", "maximum"),
        ({"type": "string", "pattern": r"^(?!x)\p{L}+$"}, '"a"', "pattern"),
    ],
)
def test_what_is_out_of_reach_is_relaxed_unless_strict(allows, schema, text, keyword):
    assert allows(schema=schema)(text)
    with pytest.raises(ForerunError, match=keyword):
        allows(schema=schema, strict=True)


def test_optional_properties_may_make_up_the_least_number(allows):
    schema = {"properties": {"a": {}, "b": {}}, "minProperties": 2, "additionalProperties": False}
    assert allows(schema=schema)('{"a":1,"b":2}')


@pytest.mark.parametrize(
    "more", [{"allOf": [{"properties": {"b": {}}, "required": ["b"]}]}, {"required": ["a", "b"]}]
)
def test_a_tool_may_name_parameters_outside_its_properties(allows, more):
    parameters = {"properties": {"a": {}}, "required": ["a"]} | more
    test = allows([{"function": {"name": "f", "parameters": parameters}}], must_call=True)
    assert test('<tool_call>{"name": "f", "arguments": {"a":1,"b":2}}</tool_call>')


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ({"schema": {"const": "a<|im_end|>"}}, '"a<|im_end|>"'),
        ({"choices": ["<|im_end|>x"]}, "<|im_end|>x"),
        ({"regex": r"<\|im_start\|>x"}, "<|im_start|>x"),
        ({"grammar": 'root ::= "<|im_start|>x"'}, "<|im_start|>x"),
    ],
)
def test_a_literal_that_spells_a_control_token_stays_text(allows, form, text):
    assert allows(**form)(text)


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (r'root ::= "\u00e9\u0022\U0001F98A\\u0041" [\u0041-\u00e0]', 'é"🦊\\u0041B'),
        ('root ::= start{2}  # start "again\nstart ::= "start"', "startstart"),
        ('root ::= Ab ab a-b a_b\nAb ::= "1"\nab ::= "2"\na-b ::= "3"\na_b ::= [4]', "1234"),
    ],
)
def test_gbnf_as_llama_cpp_takes_it(allows, grammar, text):
    test = allows(grammar=grammar)
    assert (test(text), test(text[:-1])) == (True, False)


def test_digits_are_ascii(allows):
    test = allows(regex=r"\d[\d.]")
    assert (test("12"), test("1."), test("1\u0662")) == (True, True, False)
