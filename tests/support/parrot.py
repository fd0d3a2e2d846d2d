"""The command, with a target that says the last message back. To "NaN" its logits are NaN.

It needs a checkpoint with the byte tokenizer, and passes over whatever a grammar forced it to say.
"""

import functools

import numpy as np

from forerun import __main__
from forerun.runtime.loaders.native_loaders import NativeLoader
from scripted import ScriptedBackend

START, END = 256, 257


def load_parrot(loader, plan, *_):
    encode, decode = loader.model.tokenizer.encode, loader.model.tokenizer.decode

    @functools.cache
    def with_controls(message):
        """It says as a control token what it was told as text."""
        return [*encode(decode(message)), END]

    user, assistant, broken = len("<user\n"), len("<assistant\n"), encode("NaN")

    def script(text):
        logits = np.linspace(-20, -21, loader.vocabulary)
        logits[END] = -19
        starts = [place for place, token in enumerate(text) if token == START]
        if len(starts) > 1:
            message = with_controls(tuple(text[starts[-2] + user : starts[-1] - 2]))
            said = len(text) - starts[-1] - assistant
            if message[:-1] == broken:
                return logits * np.nan
            if 0 <= said < len(message):
                logits[message[said]] = 0
        return logits

    return ScriptedBackend(script, plan.context)


if __name__ == "__main__":
    NativeLoader.load = load_parrot
    __main__.main()
