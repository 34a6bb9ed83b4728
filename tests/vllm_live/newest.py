"""Run by test_newest.py, with the newest official vLLM first on the path: `newest.py BANK...`.

That build has no engine without a GPU. So this script uses the parts that the lens extends, which do run on a CPU
(options, configuration, renderer, model class and weight loader), and simulates the engine between them.
"""

import asyncio
import json
import os
import sys
import tempfile
from argparse import Namespace
from contextlib import closing
from functools import wraps
from types import SimpleNamespace

import torch
import vllm
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class EnginelessPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Skip the CPU engine's requirements, such as its kernels, which this build lacks."""
        vllm_config.compilation_config.custom_ops = ["none"]


vllm.platforms.current_platform = EnginelessPlatform()
torch.ops._C.gelu_quick = None  # CLIP looks this kernel up, and then runs without it


def create_vllm_config(bank, *arguments):
    from vllm.engine.arg_utils import AsyncEngineArgs

    from easylens.serving import launcher
    from easylens.serving.options import ServerOptions

    options = ServerOptions(bank=bank)
    recipe = launcher.load_recipe(options)
    args = launcher.parse_vllm_arguments(recipe.model, ["--dtype", "float32", "--enforce-eager", *arguments])
    launcher.add_lens_arguments(args, options, recipe)
    return AsyncEngineArgs.from_cli_args(Namespace(**vars(args) | {"model": args.model_tag})).create_engine_config()


def load_model(config):
    from vllm import distributed
    from vllm.model_executor.model_loader import get_model

    if not distributed.model_parallel_is_initialized():
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/ranks", 0, "gloo")
        distributed.initialize_model_parallel()
    return get_model(vllm_config=config)


async def encode_with_vllm(config, model, images):
    """Return the features that the language model would receive, and the response's report."""
    from vllm.multimodal.utils import group_and_batch_mm_items
    from vllm.renderers import ChatParams
    from vllm.renderers.registry import renderer_from_config

    from easylens.serving.exchange import Exchange, current_exchange
    from easylens.serving.vllm_patches import patch_engine
    from servers import build_messages

    async def generate(prompt):
        ((_, batch),) = group_and_batch_mm_items(prompt["mm_kwargs"]["image"])
        with torch.inference_mode():
            yield SimpleNamespace(finished=True, features=torch.cat(list(model.embed_multimodal(**batch))))

    async def receive():
        return {"body": b"{}"}

    engine = SimpleNamespace(renderer=renderer_from_config(config), generate=generate)
    with patch_engine(engine), closing(Exchange(receive, None)) as exchange:
        current_exchange.set(exchange)
        await exchange.receive()
        _, (prompt,) = await engine.renderer.render_chat_async([build_messages(*images)], ChatParams())
        (output,) = [output async for output in engine.generate(prompt)]
    return output.features, exchange.report


def encode_with_library(bank, images):
    """Return the features and the scans from the transformers path."""
    from parity import Reference

    reference, outputs = Reference(bank), []
    get_image_features = reference.model.model.get_image_features

    @wraps(get_image_features)
    def record_features(*args, **kwargs):
        outputs.append(get_image_features(*args, **kwargs))  # the lens then writes its cue in place
        return outputs[-1]

    backbone = reference.backbone
    reference.model.model.get_image_features = record_features
    _, scans = reference.ask_question(*images)
    levels = [backbone.projected(outputs[0]), *backbone.side_inputs(outputs[0])]
    return torch.cat([torch.cat([part.flatten(0, -2) for part in parts]) for parts in levels], 1), scans


def check_quantization_config(bank):
    """Assert that `serve` exempts the vision encoder from quantization. No model is built: the kernels need a GPU."""
    from vllm.model_executor.layers.quantization.online.base import should_ignore_layer

    from easylens.serving.families import get_family

    model_config = create_vllm_config(bank, "--quantization", "fp8_per_tensor", "--dtype", "bfloat16").model_config
    family = get_family(model_config.hf_config.model_type)
    layers = f"{family.blocks_path}.0.mlp.fc1", "language_model.model.layers.0.mlp.down_proj"
    ignored = [should_ignore_layer(name, model_config.quantization_config.ignore, use_fnmatch=True) for name in layers]
    assert ignored == [True, False], model_config.quantization_config


def main():
    from vllm.config import set_current_vllm_config
    from vllm.plugins import load_general_plugins

    import easylens.serving.middleware  # noqa: F401
    from easylens.serving import models
    from easylens.serving.families import FAMILIES
    from easylens.serving.ipc import SOCKET_PATH_VARIABLE
    from parity import extract_regions
    from spots import spot_image

    load_general_plugins()
    # vLLM starts a process to inspect each class that is registered by name, so register all but the first directly.
    for family in list(FAMILIES.values())[1:]:
        vllm.ModelRegistry.register_model(family.lens_architecture, getattr(models, family.lens_architecture))
    images = spot_image(901)[0], spot_image(902, (144, 96), [(0.6, 0.3)])[0]
    for bank in sys.argv[1:]:
        os.environ.pop(SOCKET_PATH_VARIABLE, None)
        config = create_vllm_config(bank)
        with set_current_vllm_config(config):
            features, report = asyncio.run(encode_with_vllm(config, load_model(config), images))
        expected_features, scans = encode_with_library(bank, images)
        assert extract_regions(report["images"]) == extract_regions(scans), (report, scans)
        assert report["images"][1]["cued"]
        assert [image["unseen"] for image in report["images"]] == [scan["unseen"] for scan in scans]
        check_quantization_config(bank)
        torch.testing.assert_close(features, expected_features, atol=2e-3, rtol=2e-3)
        print("CHECKED", json.dumps([vllm.__version__, config.model_config.architecture]), flush=True)


if __name__ == "__main__":
    main()
