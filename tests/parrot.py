"""The command, with a target that says the last message back. To "NaN" its logits are NaN.

It needs a checkpoint with the byte tokenizer, and passes over whatever a grammar forced it to say.
"""

import numpy as np

from forerun import __main__, assembly
from scripted import ScriptedBackend

START, END = 256, 257


def load_parrot(part, budget, *_):
    encode = part.model.tokenizer.encode
    user, assistant, broken = len("<user\n"), len("<assistant\n"), encode("NaN")

    def script(text):
        logits = np.linspace(-20, -21, END + 1)
        logits[END] = -19
        starts = [place for place, token in enumerate(text) if token == START]
        if len(starts) > 1:
            message = text[starts[-2] + user : starts[-1] - 1]
            said = len(text) - starts[-1] - assistant
            if message[:-1] == broken:
                return logits * np.nan
            if 0 <= said < len(message):
                logits[message[said]] = 0
        return logits

    return ScriptedBackend(script, budget.context)


if __name__ == "__main__":
    assembly.load_backend = load_parrot
    __main__.main()
