"""Tiny vision-language models, with prompts."""

import torch
import transformers
from sweep import tiny_fields, tiny_model

IMAGE, VISION_START = 199, 198


def with_image(model_type):
    """A tiny vision-language model, and a prompt with one image of four tokens."""
    defaults = transformers.AutoConfig.for_model(model_type)
    tower = defaults.vision_config or defaults.sub_configs["vision_config"]()
    text, vision = tiny_fields(defaults.text_config), tiny_fields(tower)
    vision.pop("is_decoder", None)
    x = torch.tensor([[11, 12, VISION_START, *[IMAGE] * 4, 13, 14, 15]])
    inputs = {"input_ids": x, "attention_mask": torch.ones_like(x)}
    fields = {"text_config": text, "vision_config": vision, "image_token_id": IMAGE}
    if model_type == "qwen3_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
        vision |= {"patch_size": 4, "out_hidden_size": 64, "deepstack_visual_indexes": [1]}
        fields["vision_start_token_id"] = VISION_START
        inputs |= {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        inputs["mm_token_type_ids"] = (x == IMAGE).long()
    elif model_type == "gemma4":
        text["use_bidirectional_attention"] = "vision"
        vision |= {"patch_size": 4, "pooling_kernel_size": 2, "num_key_value_heads": 4}
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
        inputs |= {"pixel_values": torch.rand(1, 16, 48), "image_position_ids": places}
        inputs["mm_token_type_ids"] = (x == IMAGE).long()
    else:
        vision |= {"image_size": 8, "patch_size": 4}
        inputs["pixel_values"] = torch.randn(1, 3, 8, 8)
    if model_type == "gemma3":
        fields["mm_tokens_per_image"] = 4
        inputs["token_type_ids"] = (x == IMAGE).long()
    model = tiny_model(model_type, transformers.AutoModelForImageTextToText, **fields)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # it starts as zeros, which would make an image's tokens alike
            weight.data.normal_(0, 0.1)
    return model, inputs
