"""Lets the tests run where only the extra `test` is installed, as on another system's wheel.

It is a pytest plugin that skips the tests which import a heavy package, and it writes tiny Llamas.
"""

import importlib.util
import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

HEAVY = {"playwright", "ray", "sentence_transformers", "torch", "transformers", "triton"}
HAS_TORCH = bool(importlib.util.find_spec("torch"))


def missing_package(error):
    """The heavy package whose lack has raised `error`, unless Forerun's own work needed it."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    if error and error.name in HEAVY:
        frames = pytest.ExceptionInfo.from_exception(error).traceback
        ours = [
            one for one in frames if one.frame.f_globals.get("__name__", "").startswith("forerun")
        ]
        if all(one.name == "<module>" for one in ours):
            return error.name
    return None


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if name := missing_package(error):
                pytest.skip(f"needs {name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and (name := missing_package(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"needs {name}")
    return report


def write_llama(folder, config, noise):
    """Like a checkpoint of transformers, with other random numbers."""
    config = {"model_type": "llama", "tie_word_embeddings": False, "dtype": "bfloat16"} | config
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = (head * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    layer = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    random, tensors = np.random.default_rng(1), {}
    for name, shape in shapes.items():
        values = random.normal(*((1, 0.2) if "norm" in name else (0, 0.12)), shape)
        values += noise * random.normal(size=shape)
        tensors[f"{name}.weight"] = values.astype(ml_dtypes.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        json.dumps(config | {"architectures": ["LlamaForCausalLM"]})
    )
    ends = {name: config[name] for name in ("bos_token_id", "eos_token_id")}
    (folder / "generation_config.json").write_text(json.dumps(ends))
