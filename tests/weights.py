"""The pretrained weights that the tests use. `python tests/weights.py` downloads them."""

SMALL_BACKBONE = "mobilenetv3_small_100.lamb_in1k"
DEFAULT_BACKBONES = ["tf_efficientnetv2_b0.in1k", "vit_small_patch14_dinov2.lvd142m"]
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGE_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]

if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    for name in [SMALL_BACKBONE, *DEFAULT_BACKBONES]:
        hf_hub_download(f"timm/{name}", "model.safetensors")
    for filename in LANGUAGE_MODEL_FILES:
        hf_hub_download(LANGUAGE_MODEL, filename)
