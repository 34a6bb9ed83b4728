"""The checks at a server's startup: its options, vLLM's release, and the checkpoint's fingerprint."""

from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from easylens.backbones.fingerprint import check_fingerprint, sample_weight
from easylens.bank.bank import Bank
from easylens.errors import EasyLensError, ModelError
from easylens.serving.config_checks import check_config, check_release, check_unquantized
from easylens.serving.families import FAMILIES, get_fingerprint_name
from easylens.serving.launcher import select_dtype
from easylens_cli.main import main


@pytest.mark.parametrize(
    ("requested_dtype", "bank_dtype", "expected_with_bfloat16", "expected_without_bfloat16"),
    [
        ("auto", "bfloat16", "bfloat16", "float32"),
        ("auto", "float32", "float32", "float32"),
        ("auto", None, "auto", "float32"),
        ("half", "bfloat16", "half", "half"),
    ],
)
def test_select_dtype_replaces_unsupported_bfloat16_with_float32(
    requested_dtype, bank_dtype, expected_with_bfloat16, expected_without_bfloat16
):
    assert select_dtype(requested_dtype, bank_dtype, ["bfloat16", "float16", "float32"]) == expected_with_bfloat16
    assert select_dtype(requested_dtype, bank_dtype, ["float16", "float32"]) == expected_without_bfloat16


def test_select_dtype_rejects_explicit_unsupported_bfloat16():
    with pytest.raises(EasyLensError, match="serve in float32"):
        select_dtype("bfloat16", "bfloat16", ["float16", "float32"])


def make_vllm_config():
    """Return the parts of vLLM's configuration that `check_config` reads. The live tests use the real one."""
    multimodal_config = SimpleNamespace(
        mm_encoder_tp_mode="weights",
        mm_encoder_attn_dtype=None,
        enable_mm_embeds=False,
        mm_encoder_only=False,
        video_pruning_rate=None,
        get_limit_per_prompt=lambda modality: 9,
    )
    return SimpleNamespace(
        model_config=SimpleNamespace(
            hf_config=SimpleNamespace(model_type="gemma3"),
            architecture="EasyLensGemma3ForConditionalGeneration",
            runner_type="generate",
            multimodal_config=multimodal_config,
        ),
        parallel_config=SimpleNamespace(data_parallel_size=1, use_ray=False),
        compilation_config=SimpleNamespace(compile_mm_encoder=False, cudagraph_mm_encoder=False),
        lora_config=None,
        ec_transfer_config=None,
        additional_config={"easylens": {"bank": "banks/lung"}},
    )


@pytest.mark.parametrize(
    ("path", "value", "expected_message"),
    [
        ("compilation_config.compile_mm_encoder", True, "compile_mm_encoder"),
        ("compilation_config.cudagraph_mm_encoder", True, "cudagraph_mm_encoder"),
        ("model_config.multimodal_config.mm_encoder_tp_mode", "data", "tp-mode"),
        ("model_config.multimodal_config.mm_encoder_attn_dtype", "fp8", "attn-dtype"),
        ("model_config.multimodal_config.enable_mm_embeds", True, "mm-embeds"),
        ("model_config.multimodal_config.mm_encoder_only", True, "encoder-only"),
        ("model_config.multimodal_config.video_pruning_rate", 0.5, "pruning"),
        ("model_config.multimodal_config.get_limit_per_prompt", lambda modality: 0, "0 images"),
        ("model_config.runner_type", "pooling", "--runner pooling"),
        ("model_config.architecture", "TransformersMultiModalForCausalLM", "not the lens's class"),
        ("model_config.hf_config.model_type", "phi3_v", "can't be served"),
        ("parallel_config.data_parallel_size", 2, "one server for each replica"),
        ("parallel_config.use_ray", True, "Ray"),
        ("lora_config", SimpleNamespace(enable_tower_connector_lora=True), "vision weights"),
        ("ec_transfer_config", SimpleNamespace(), "another server"),
        ("additional_config", {}, "needs its bank"),
        ("additional_config", {"easylens": {"bank": "b", "lookup": "guess"}}, "lookup"),
        ("additional_config", {"easylens": {"bank": "b", "settings": {"strenght": 1}}}, "strenght"),
    ],
)
def test_check_config_rejects_unsupported_option(path, value, expected_message):
    vllm_config = make_vllm_config()
    *owner_names, name = path.split(".")
    check_config(vllm_config)
    setattr(reduce(getattr, owner_names, vllm_config), name, value)
    with pytest.raises(EasyLensError, match=expected_message):
        check_config(vllm_config)


def test_check_unquantized_rejects_quantized_vision_block():
    blocks = torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.LayerNorm(1)])
    blocks[0].quant_method = type("UnquantizedLinearMethod", (), {})()
    check_unquantized(blocks, FAMILIES["gemma3"])
    blocks[0].quant_method = type("Fp8PerTensorOnlineLinearMethod", (), {})()
    with pytest.raises(ModelError, match=r'"ignore": \["\*vision_tower\.\*"\]'):
        check_unquantized(blocks, FAMILIES["gemma3"])


def test_check_config_rejects_rust_frontend(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(EasyLensError, match="RUST"):
        check_config(make_vllm_config())


@pytest.mark.parametrize("release", ["0.31.9", "0.37.0", "0.4.0", "1.32.0", "dev"])
def test_check_release_rejects_untested_release(release):
    check_release("0.32.0+cpu")
    check_release("0.36.1")
    with pytest.raises(ModelError, match=r"0\.32 to 0\.36"):
        check_release(release)


def test_checkpoint_weights_match_bank_fingerprint(llava, tiny_model, tiny_bank):
    weights = load_file(tiny_model("llava") / "model.safetensors")
    fingerprint = {get_fingerprint_name(name): sample_weight(weight) for name, weight in weights.items()}
    with Bank.open(tiny_bank("llava")) as bank:
        recipe = bank.open_snapshot().description.recipe
    check_fingerprint(fingerprint, llava[1], recipe)
    with pytest.raises(ModelError, match="weights differ"):
        check_fingerprint(fingerprint | {"0.mlp.fc1.weight": fingerprint["1.mlp.fc1.weight"]}, llava[1], recipe)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vision_tower.vision_model.encoder.layers.3.mlp.fc1.bias", "3.mlp.fc1.bias"),
        ("vision_tower.vision_model.embeddings.patch_embedding.weight", "stem.patch_embedding.weight"),
        ("model.visual.patch_embed.proj.weight", "stem.proj.weight"),
        ("visual.blocks.10.attn.qkv.weight", "10.attn.qkv.weight"),
        ("language_model.model.layers.3.mlp.up_proj.weight", None),
    ],
)
def test_get_fingerprint_name_maps_published_weight_names(name, expected):
    assert get_fingerprint_name(name) == expected


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [(["--version", "9"], "Version 9"), (["--preset", "x"], "preset"), (["--set", "seeds=0", "--port", "1"], "seeds")],
)
def test_serve_command_rejects_invalid_arguments_before_importing_vllm(tiny_bank, capsys, arguments, expected_message):
    with pytest.raises(SystemExit):
        main(["serve", "--bank", str(tiny_bank("llava")), *arguments])
    assert expected_message in capsys.readouterr().err
