"""Fine-tunes a pretrained text encoder to tell prose from code, with an evaluator beside it.

    muster run -n 2 examples/fine_tune.py train DIRECTORY
    python examples/fine_tune.py evaluate DIRECTORY

It needs huggingface_hub. The model is sentence-transformers/all-MiniLM-L6-v2, of which it takes
the first two layers. The lines to classify come from Python's own library.
"""

import inspect
import json
import pathlib
import pydoc_data.topics
import re
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint.checkpoint_managers import BestN

from muster import checkpointing, runtime

WIDTH, HEADS, LAYERS, TOKENS, BATCH, STEPS = 384, 12, 2, 16, 16, 16


def download():
    names = ["model.safetensors", "vocab.txt"]
    model = "sentence-transformers/all-MiniLM-L6-v2"
    return pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=names))


def dataset(base):
    """Token ids and labels, shuffled. The first 64 are held out."""
    texts = ["\n".join(pydoc_data.topics.topics.values()), inspect.getsource(inspect)]
    lines = [[line for line in text.splitlines() if len(line) > 40][:200] for text in texts]
    vocabulary = {word: n for n, word in enumerate((base / "vocab.txt").read_text().split("\n"))}
    ids = np.zeros((len(lines[0] + lines[1]), TOKENS), np.int32)
    for row, line in zip(ids, lines[0] + lines[1], strict=True):
        words = ["[CLS]", *re.findall(r"[a-z]+|\S", line.lower())][:TOKENS]
        row[: len(words)] = [vocabulary.get(word, vocabulary["[UNK]"]) for word in words]
    order = np.random.default_rng(0).permutation(len(ids))
    return ids[order], (order >= len(lines[0])).astype(np.int32)


def initial_parameters():
    def dense(outputs, inputs):
        return {"weight": jnp.zeros((outputs, inputs)), "bias": jnp.zeros(outputs)}

    def norm():
        return {"weight": jnp.ones(WIDTH), "bias": jnp.zeros(WIDTH)}

    def layer():
        projections = {name: dense(WIDTH, WIDTH) for name in ("query", "key", "value")}
        output = {"dense": dense(WIDTH, WIDTH), "LayerNorm": norm()}
        return {
            "attention": {"self": projections, "output": output},
            "intermediate": {"dense": dense(4 * WIDTH, WIDTH)},
            "output": {"dense": dense(WIDTH, 4 * WIDTH), "LayerNorm": norm()},
        }

    sizes = {"word": 30522, "position": 512, "token_type": 2}
    frozen = {
        f"{name}_embeddings": {"weight": jnp.zeros((size, WIDTH), jnp.bfloat16)}
        for name, size in sizes.items()
    }
    model = {"encoder": [layer() for _ in range(LAYERS)], "head": dense(2, WIDTH)}
    return {"frozen": frozen | {"LayerNorm": norm()}, "model": model}


def loss_of(model, frozen, ids, labels):
    def dense(p, x):
        return x @ p["weight"].T + p["bias"]

    def norm(p, x):
        return jax.nn.standardize(x, epsilon=1e-12) * p["weight"] + p["bias"]

    words, places, types = (
        frozen[f"{name}_embeddings"]["weight"] for name in ("word", "position", "token_type")
    )
    x = norm(frozen["LayerNorm"], words[ids].astype(jnp.float32) + places[:TOKENS] + types[0])
    for layer in model["encoder"]:
        own, output = layer["attention"]["self"], layer["attention"]["output"]
        heads = [dense(own[n], x).reshape(*ids.shape, HEADS, -1) for n in ("query", "key", "value")]
        mixed = jax.nn.dot_product_attention(*heads, mask=(ids > 0)[:, None, None])
        x = norm(output["LayerNorm"], x + dense(output["dense"], mixed.reshape(x.shape)))
        wide = jax.nn.gelu(dense(layer["intermediate"]["dense"], x), approximate=False)
        x = norm(layer["output"]["LayerNorm"], x + dense(layer["output"]["dense"], wide))
    logits = dense(model["head"], x.mean(1))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def train(base, root):
    ids, labels = dataset(base)
    optimizer, held_out_loss = optax.adam(1e-3), jax.jit(loss_of)
    everywhere = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec())

    @jax.jit(out_shardings=everywhere)
    def initial_state():
        params = initial_parameters()
        return params | {"moments": optimizer.init(params["model"])}

    @jax.jit(donate_argnums=0, out_shardings=everywhere)
    def train_step(state, *batch):
        batch = jax.lax.with_sharding_constraint(batch, everywhere.update(spec=("data",)))
        gradients = jax.grad(loss_of)(state["model"], state["frozen"], *batch)
        updates, moments = optimizer.update(gradients, state["moments"])
        return state | {"model": optax.apply_updates(state["model"], updates), "moments": moments}

    best_two = BestN(get_metric_fn=lambda metrics: metrics["loss"], reverse=True, n=2)
    persistent = checkpointing.PersistentCheckpointOptions(
        save_interval_steps=3, preservation_policy=best_two
    )
    options = checkpointing.CheckpointManagerOptions(persistent=persistent)
    local, state = root / f"host-{jax.process_index()}", initial_state()
    with checkpointing.CheckpointManager(local, root / "store", options=options) as manager:
        if not (restored := manager.restore(state, donate=True)):
            rename = {"embeddings": "frozen", "encoder.layer": "model.encoder"}
            restored = checkpointing.load(
                base, state, rename=rename, partial=True, cast=True, keep_missing=True, donate=True
            )
            assert all(path.startswith(("model.head", "moments")) for path in restored.kept)
        state = restored.state
        for step in range(restored.step + 1, STEPS):
            rows = slice(64 + step * BATCH, 64 + (step + 1) * BATCH)
            state, metrics = train_step(state, ids[rows], labels[rows]), None
            if step % 3 == 0:
                loss = held_out_loss(state["model"], state["frozen"], ids[:64], labels[:64])
                metrics = {"loss": loss}
            manager.save(step, state, metrics=metrics)
    return restored.step, manager.best_step()


def evaluate(base, root):
    ids, labels = dataset(base)
    target, held_out_loss = initial_parameters(), jax.jit(loss_of)
    for restored in checkpointing.follow(root / "store", target, partial=True, timeout=300):
        params = restored.state
        loss = held_out_loss(params["model"], params["frozen"], ids[:64], labels[:64])
        print(json.dumps({"step": restored.step, "loss": float(loss)}), flush=True)


if __name__ == "__main__":
    runtime.initialize()
    {"train": train, "evaluate": evaluate}[sys.argv[1]](download(), pathlib.Path(sys.argv[2]))
