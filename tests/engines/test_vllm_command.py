"""`vllm serve FOLDER`, as a user runs it: in its own processes, compiled, and with no code of ours imported first."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import vllm

from tests import processes
from tests.engines.vllm_harness import check, prompt, trained_model
from tests.hf import models


@contextlib.contextmanager
def serving(folder, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # In fp32, so that the tokens can be compared exactly.
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--dtype=float32", "--host=127.0.0.1"]
    # The command asks for the version of the distribution `vllm`, and the CPU build has another name.
    (alias := log.parent / "site/vllm.dist-info").mkdir(parents=True)
    (alias / "METADATA").write_text(f"Name: vllm\nVersion: {vllm.__version__}+cpu\n")
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(alias.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    with log.open("w") as output:
        server = subprocess.Popen([*command, f"--port={port}"], env=environment, stdout=output, stderr=output)
    try:
        while "Application startup complete" not in log.read_text():
            if server.poll() is not None:
                pytest.fail(log.read_text())
            time.sleep(0.5)
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            yield session, f"http://127.0.0.1:{port}"
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(60)


def ask(session, url, model, prompts):
    options = {"max_tokens": 12, "temperature": 0, "logprobs": 4, "ignore_eos": True}
    body = {"prompt": prompts, "return_token_ids": True, "return_tokens_as_token_ids": True, **options}
    answers = session.post(f"{url}/v1/completions", json=body).json()["choices"]
    for given, answer in zip(prompts, answers, strict=True):
        top = answer["logprobs"]["top_logprobs"]
        logprobs = [{int(key.removeprefix("token_id:")): each[key] for key in each} for each in top]
        check(model, given, answer["token_ids"], logprobs)


def follow_the_guides_recipe(url):
    guide = (processes.ROOT / "docs/serving.md").read_text(encoding="utf-8")
    recipe = next(block for block in guide.split("```sh\n") if "reload_weights" in block).split("```")[0]
    with requests.Session() as session:
        session.trust_env = False
        for line in recipe.splitlines():
            words = shlex.split(line.replace("localhost:8000", url), comments=True)
            address, body = next(word for word in words if word.startswith(url)), words[-1] * ("-d" in words)
            session.post(address, data=body).raise_for_status()


def test_vllm_serve_and_a_change_of_its_memory(tmp_path):
    model, folder, log = trained_model("qwen3"), tmp_path / "model", tmp_path / "log"
    model.save_pretrained(folder)
    models.letter_tokenizer().save_pretrained(folder)
    long = prompt(131, 0)
    with serving(folder, log) as (session, url):
        for prompts in [long, prompt(2, 1), prompt(30, 2)], [long[:129]]:
            ask(session, url, model, prompts)
        metrics = session.get(f"{url}/metrics").text.splitlines()

        models.layers_of(model)[0].table.weight.data.neg_()
        model.save_pretrained(folder)
        with pytest.raises(AssertionError):
            ask(session, url, model, [long])
        follow_the_guides_recipe(url)
        ask(session, url, model, [long])  # whose first 128 tokens were in the prefix cache
    assert [line.split()[-1] for line in metrics if line.startswith("vllm:prefix_cache_hits_total")] == ["128.0"]
    compiled = Path(os.environ["VLLM_CACHE_ROOT"]).rglob("inductor_cache/**/*.py")
    assert any("ops.engram.vllm_add_memory" in path.read_text() for path in compiled)
