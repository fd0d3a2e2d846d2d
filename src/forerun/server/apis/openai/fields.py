"""How each request field of OpenAI's API, vLLM and llama.cpp's server is handled.

A field that is not listed is silently ignored. So is a listed one with a neutral value.
"""

import enum
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from forerun.server.apis.api_errors import invalid


class FieldOutcome(enum.Enum):
    APPLIED = enum.auto()  # if the route's body declares it, and otherwise as IGNORED
    REFUSED = enum.auto()  # ignoring the field would answer a different question
    IGNORED = enum.auto()  # the reply's header and the log name the field
    HARMLESS = enum.auto()  # silently ignored, since it cannot change the answer


class Rule(NamedTuple):
    outcome: FieldOutcome
    neutral: tuple[Any, ...] = ()  # values that ask for nothing, besides null
    reason: str = ""


_EMPTY: tuple[Any, ...] = (False, "", [], {})  # 0 equals False


def _applied(names: str, *neutral: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(FieldOutcome.APPLIED, neutral or _EMPTY))


def _refused(names: str, reason: str, *neutral: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(FieldOutcome.REFUSED, neutral or _EMPTY, reason))


def _ignored(names: str, *neutral: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(FieldOutcome.IGNORED, neutral or _EMPTY))


def _harmless(names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(FieldOutcome.HARMLESS))


FIELDS: Mapping[str, Rule] = {
    # Forerun's own.
    **_applied("speculation"),
    # OpenAI's.
    **_applied("model messages prompt n best_of stream stream_options echo prediction"),
    **_applied("max_tokens max_completion_tokens stop seed temperature top_p logit_bias"),
    **_applied("frequency_penalty presence_penalty logprobs top_logprobs"),
    **_applied("response_format tools reasoning_effort"),
    **_applied("tool_choice", "auto", "none"),
    **_applied("parallel_tool_calls", True, False),
    **_applied("suffix"),
    **_refused("functions", "this older form is not supported; use tools"),
    **_refused("function_call", "this older form is not supported; use tool_choice"),
    **_refused("audio", "only text is supported"),
    **_refused("modalities", "only text is supported", [], ["text"]),
    **_refused("web_search_options", "there is no web search; offer a tool for it", False),
    **_ignored("verbosity", "medium"),
    **_ignored("moderation"),
    **_applied("user safety_identifier metadata"),
    **_harmless("store service_tier"),
    **_harmless("prompt_cache_key prompt_cache_options prompt_cache_retention"),
    # vLLM's.
    **_applied("top_k min_p repetition_penalty ignore_eos min_tokens allowed_token_ids"),
    **_applied("stop_token_ids include_stop_str_in_output skip_special_tokens cache_salt"),
    **_applied("structured_outputs guided_json guided_regex guided_choice guided_grammar"),
    **_applied("chat_template_kwargs continue_final_message thinking_token_budget"),
    **_applied("add_generation_prompt include_reasoning", True),
    **_applied("add_special_tokens", False),
    **_refused("bad_words", "banning words is not supported; ban tokens with logit_bias"),
    **_refused("structural_tag", "it is not supported; use tools, or a grammar"),
    **_refused("guided_whitespace_pattern", "the layout of JSON is fixed; use a grammar"),
    **_refused("chat_template", "a request may not bring its own; use /v1/completions"),
    **_refused("documents", "they would not reach the prompt; put them in a message"),
    **_refused("prompt_embeds", "only text and token ids are supported"),
    **_refused("truncate_prompt_tokens", "prompts are never cut; shorten it yourself", 0),
    **_ignored("use_beam_search watermarking repetition_detection logits_processors vllm_xargs"),
    **_ignored("length_penalty", 1),
    **_ignored("prompt_logprobs", ""),
    **_ignored("logprob_token_ids return_token_ids return_tokens_as_token_ids"),
    **_ignored("return_token_offsets return_prompt_text return_weight_versions"),
    **_harmless("priority request_id session_id stream_interval guided_decoding_backend"),
    **_harmless("spaces_between_special_tokens truncation_side routed_experts_prompt_start"),
    **_harmless("kv_transfer_params ec_transfer_params"),
    **_harmless("media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs"),
    # llama.cpp's.
    **_applied("json_schema grammar n_predict n_cmpl repeat_penalty"),
    **_applied("cache_prompt", True),
    **_applied("return_progress"),
    **_applied("reasoning_budget_tokens thinking_budget_tokens", -1),
    **_refused("grammar_lazy grammar_triggers", "a grammar binds the answer from its start"),
    **_refused("n_indent", "it is not supported; use stop"),
    **_refused("lora", "adapters are not supported; merge it into the model"),
    **_ignored("mirostat xtc_probability dry_multiplier dynatemp_range samplers"),
    **_ignored("typical_p tfs_z", 1),
    **_ignored("top_n_sigma adaptive_target t_max_predict_ms", -1, 0),
    **_ignored("repeat_last_n", -1),
    **_ignored("min_keep", 0, 1),
    **_ignored("reasoning_format", "auto", "deepseek"),
    **_ignored("n_probs post_sampling_probs return_tokens response_fields"),
    # These only tune a feature above, a cache, or extra reporting.
    **_harmless("mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent adaptive_decay"),
    **_harmless("dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers"),
    **_harmless("reasoning_control reasoning_budget_message reasoning_budget_start_tag"),
    **_harmless("reasoning_budget_end_tag reasoning_budget_end_tags preserved_tokens"),
    **_harmless("n_cache_reuse n_keep n_discard id_slot backend_sampling"),
    **_harmless("verbose timings_per_token sse_ping_interval"),
    # The thinking switches of Ollama, OpenRouter, DeepSeek and Qwen's own API.
    **_applied("think reasoning thinking enable_thinking"),
}


def ignored_fields(given: Mapping[str, Any], applied: Collection[str]) -> list[str]:
    """Returns the ignored fields' names for the reply's header. Raises for a refused field."""
    ignored = []
    for name, rule in FIELDS.items():
        value = given.get(name)
        if (
            value is None
            or name in applied
            or rule.outcome is FieldOutcome.HARMLESS
            or value in rule.neutral
        ):
            continue
        if rule.outcome is FieldOutcome.REFUSED:
            raise invalid(name, rule.reason)
        ignored.append(name)
    return ignored
