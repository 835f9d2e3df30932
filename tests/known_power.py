"""Make the encoder's work advance a controlled clock and draw a known power."""

import numpy as np
import torch

from jouleroute.backbones.encoder import Encoder
from jouleroute.devices import hardware
from jouleroute.energy import meters
from jouleroute.measure import timing
from jouleroute.models.words import Words
from jouleroute.routing.engine import GraphEngine
from standins import World

WATTS = 9.0
SECONDS_PER_TOKEN_LAYER = 2e-4
SECONDS_PER_TOKEN_EMBEDDED = 1e-4
SECONDS_PER_WORD_COUNT = 2e-3  # TF-IDF, for one text


def joules(tokens, layers):
    return WATTS * tokens * (SECONDS_PER_TOKEN_EMBEDDED + layers * SECONDS_PER_TOKEN_LAYER)


def install(folder, meter, patch, watts=lambda world, index: WATTS, busy=1.0, call=0.0):
    """Return the installed world. `watts` gives the power above idle while a block runs.

    A block keeps the share `busy` of the device at work, and takes `call` seconds to call at all.
    """
    world, embed, block, find = (
        World(folder, meter=meter),
        Encoder.embed,
        Encoder.block,
        meters.find_meter,
    )

    world.threads = torch.get_num_threads()

    def metered_embed(self, ids, chunk):
        if isinstance(ids, torch.Tensor):  # and not a graph that is being traced
            world.work(chunk.tokens * SECONDS_PER_TOKEN_EMBEDDED, watts(world, 0))
        return embed(self, ids, chunk)

    def metered_block(self, index, hidden, chunk):
        if isinstance(hidden, torch.Tensor):
            world.work(call + chunk.tokens * SECONDS_PER_TOKEN_LAYER, watts(world, index), busy)
        return block(self, index, hidden, chunk)

    def on_cpu(seconds):
        if meter == "nvml":  # it sees only a GPU that is all but idle
            world.work(seconds, 0.05, busy=0)
        else:
            world.work(seconds, watts(world, 0))

    def metered_graph(self, inputs, gate, run=GraphEngine.run):
        answers = run(self, inputs, gate)
        spent = joules(np.array([len(ids) for ids, _ in inputs]), answers.layer).sum()
        on_cpu(spent / WATTS / 2)
        return answers

    def metered_words(self, ids, logits=Words.logits):
        on_cpu(len(ids) * SECONDS_PER_WORD_COUNT)
        return logits(self, ids)

    patch(GraphEngine, "run", metered_graph)
    patch(Words, "logits", metered_words)
    patch(Encoder, "embed", metered_embed)
    patch(Encoder, "block", metered_block)
    if meter == "nvml":  # the work is on the CPU, but the stand-in is a GPU's meter
        patch(meters, "find_meter", lambda wanted, device: find(wanted, "cuda"))
        patch(timing, "hardware", lambda device: hardware(device) | {"device": "cuda"})
    world.install()
    return world
