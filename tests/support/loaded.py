"""Real models in the real engine, on a clock that only their passes move."""

import weakref

from forerun.chat.messages import is_single_prompt
from forerun.config import parse_config
from forerun.engine.blocking_driver import BlockingDriver
from forerun.runtime.placement import place_target
from forerun.runtime.runtime import Runtime
from scripted import CLOCK, cheap, flat_to_eight


class Loaded:
    """Takes the arguments of `LLM`, and shows its insides.

    A tiny target is no dearer than its drafter, so on a real clock the controller would rightly
    never draft. Here a target's pass takes `cost(rows)`, and a drafter's is cheap.
    """

    def __init__(self, model, cost=flat_to_eight, **options):
        config = parse_config(model, **options)
        self.runtime = Runtime(place_target(config), config, CLOCK)
        self.target = self.runtime.target
        _charge(self.target, cost)
        for backend in self.runtime.drafters.backends().values():
            _charge(backend, cheap)
        self.engine = self.runtime.engine()
        self.driver = BlockingDriver(self.engine)

    def set_length(self, length):
        self.engine.replace_speculator(self.runtime.speculator(length=length))

    def stream(self, prompt, params=None):
        return self.driver.run([self.runtime.chat.request(prompt, params)])

    def generate(self, prompt, params=None):
        prompts = [prompt] if is_single_prompt(prompt) else prompt
        each = params if isinstance(params, list) else [params] * len(prompts)
        chunks = self.driver.run(list(map(self.runtime.chat.request, prompts, each)))
        answers = [chunk.completion for chunk in chunks if chunk.completion]
        return answers[0] if is_single_prompt(prompt) else answers


def _charge(backend, cost):
    # Weakly, so that a test's weights are freed without waiting for the garbage collector.
    forward = weakref.WeakMethod(backend.forward)

    def charged(segments, *others):
        CLOCK.now += cost(sum(segment.rows for segment in segments))
        return forward()(segments, *others)

    backend.forward = charged
