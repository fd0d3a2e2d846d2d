"""Runs llama.cpp's converter: SOURCE, then for each file one list of its arguments in JSON."""

import importlib
import json
import multiprocessing
import runpy
import sys

if __name__ == "__main__":
    source, *jobs = sys.argv[1:]
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion.base import ModelBase, TextModel

    # It knows tokenizers by a hash, and so not a tiny one.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    # It knows Qwen4's attention by its published name, which newer transformers replace.
    load = ModelBase.load_hparams

    def load_as_published(*args, **options):
        config = load(*args, **options)
        if "indexed_attention" in (types := config.get("layer_types") or ()):
            config["layer_types"] = [one.replace("indexed", "full") for one in types]
        return config

    ModelBase.load_hparams = staticmethod(load_as_published)
    for module in ("gemma", "gpt_oss", "granite", "lfm2", "qwen", "qwen4exp"):
        importlib.import_module(f"conversion.{module}")
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401  (once, not for each file)

    for job in jobs:
        sys.argv[1:] = json.loads(job)
        # It keeps some options in its classes.
        process = multiprocessing.get_context("fork").Process(
            target=runpy.run_path, args=(f"{source}/convert_hf_to_gguf.py", None, "__main__")
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"it failed on {job}")
