"""Records `paddle.json` from Paddle itself: `python tests/dialects/record_paddle.py`.

It needs only Paddle and NumPy. The tests read the recording, and do not import Paddle.
"""

import inspect
import json
import pathlib

import numpy as np
import paddle

STEPS_BEFORE, STEPS_AFTER = 4, 3
RUNS = [
    ("Adam", {"weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "beta1": 0.8, "beta2": 0.9, "name": "tuned"}),
    ("AdamW", {}),
    ("Adamax", {}),
    ("Lamb", {}),
    ("Momentum", {"use_nesterov": True}),
    ("SGD", {}),
    ("Adagrad", {}),
]
LONG_RUNS = [("Adam", 3000), ("AdamW", 3000), ("Lamb", 3000), ("Adamax", 700), ("Adamax", 1200)]


def to_list(tensor):
    return np.array(tensor).astype(str).astype(float).tolist()


def apply_step(optimizer, layer, gradients):
    optimizer.clear_grad()
    terms = zip(layer.parameters(), gradients, strict=True)
    sum((p * paddle.to_tensor(g)).sum() for p, g in terms).backward()
    optimizer.step()


def record_run(name, kwargs, gradients, steps_before):
    layer = paddle.nn.Linear(3, 2)
    optimizer = getattr(paddle.optimizer, name)(0.02, parameters=layer.parameters(), **kwargs)
    for step in range(steps_before):
        apply_step(optimizer, layer, gradients[step % len(gradients)])
    run = {
        "optimizer": name,
        "kwargs": kwargs,
        "count": steps_before,
        "state_dict": {key: to_list(x) for key, x in optimizer.state_dict().items()},
        "saved": {p.name: to_list(p) for p in layer.parameters()},
    }
    for step in gradients[-STEPS_AFTER:]:
        apply_step(optimizer, layer, step)
    return run | {"resumed": {p.name: to_list(p) for p in layer.parameters()}}


def get_defaults(name):
    parameters = list(inspect.signature(getattr(paddle.optimizer, name)).parameters.values())
    return {p.name: "required" if p.default is p.empty else p.default for p in parameters}


def main():
    paddle.seed(0)
    rng = np.random.default_rng(0)
    gradients = [
        [rng.normal(size=shape).astype(np.float32) for shape in [(3, 2), (2,)]]
        for _ in range(STEPS_BEFORE + STEPS_AFTER)
    ]
    runs = [record_run(name, kwargs, gradients, STEPS_BEFORE) for name, kwargs in RUNS]
    runs += [record_run(name, {}, gradients, steps) for name, steps in LONG_RUNS]
    recording = {
        "version": paddle.__version__,
        "defaults": {name: get_defaults(name) for name, _ in RUNS},
        "later_gradients": [[to_list(g) for g in step] for step in gradients[-STEPS_AFTER:]],
        "runs": runs,
    }
    text = json.dumps(recording).replace('{"optimizer"', '\n{"optimizer"')
    pathlib.Path(__file__).with_name("paddle.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
