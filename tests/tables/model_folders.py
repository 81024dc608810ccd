"""Model folders for `open_layer`: Qwen's as transformers writes them, and others tensor by tensor."""

import json

from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"


def read_tensors(folder):
    return {key: each.clone() for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def write_tensors(folder, tensors, files=5):
    """Deal them out, so that neighbours lie in different files."""
    for path in folder.glob("*.safetensors"):
        path.unlink()
    weight_map = {key: f"part-{i % files}.safetensors" for i, key in enumerate(tensors)}
    for name in set(weight_map.values()):
        save_file({key: tensors[key].clone() for key in tensors if weight_map[key] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))
