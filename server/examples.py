"""An example workload of each op that is worth a job, for the dashboard's form."""

from typing import Any

from tuner.ops.registry import plugins_ops

_BUILT_IN: dict[str, dict[str, Any]] = {
    "dense": {"m": 128, "n": 768, "k": 768},
    "group_conv2d": {
        "input": [1, 128, 56, 56],
        "out_channels": 128,
        "kernel": 3,
        "padding": 1,
        "groups": 32,
    },
    "conv1d": {"input": [1, 400, 192], "out_channels": 192, "kernel": 5, "layout": "NWC"},
    "adaptive_avg_pool": {"input": [1, 512, 20, 30], "output_size": 7},
    "adaptive_max_pool": {"input": [1, 64, 56, 56], "output_size": 7},
    "attention": {"query": [1, 12, 128, 64], "causal": True},
    "einsum": {"equation": "bqd,bkd->bqk", "shapes": [[12, 128, 64], [12, 128, 64]]},
}


def examples() -> dict[str, dict[str, Any]]:
    """Return them by op. A plug-in's has its required fields, for the user to fill in."""
    required = {
        name: {field: None for field, info in op.model_fields.items() if info.is_required()}
        for name, op in plugins_ops().items()
    }
    return {op: {"op": op, **fields} for op, fields in (_BUILT_IN | required).items()}
