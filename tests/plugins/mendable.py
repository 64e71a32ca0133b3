"""A user's op and template, with the fault that `BROKEN` names: `raises:1,2` or `wrong:4`."""

import os
from typing import ClassVar

import tuner

FAULT, _, WHERE = os.environ.get("BROKEN", "").partition(":")


@tuner.register_op
class Triple(tuner.Op):
    name: ClassVar[str] = "triple"

    def inputs(self):
        return {"x": (64,)}

    def outputs(self):
        return {"y": (64,)}

    def reference(self, x):
        if FAULT == "reference raises":
            return x[99]  # FAULT reference raises
        return x * (4 if FAULT == "reference" else 3)


@tuner.register_template
class CpuTriple(tuner.Template):
    name = "cpu_triple"
    ops = ("triple",)

    def applies(self):
        return FAULT != "applies" or self.fits  # FAULT applies

    def default(self):  # FAULT default
        return {"unroll": 3 if FAULT == "default" else 1}

    def knobs(self):  # FAULT empty
        if FAULT == "knobs":
            return self.knob  # FAULT knobs
        return {"unroll": tuner.Knob("elements in one trip", [] if FAULT == "empty" else [1, 2, 4])}

    def kernel(self, k, config):  # FAULT wrong
        fault = FAULT if str(config.unroll) in WHERE else ""
        if fault == "raises":
            k["x"][0, 0]  # FAULT raises
        for _ in k.parallel(1):
            for i in k.range(64, unroll=config.unroll):
                x = k["x"][i]
                k["y"][i] = x + x + x if fault == "rewritten" else x * (3.0 + (fault == "wrong"))
