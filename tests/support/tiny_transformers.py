"""Tiny configs of transformers' detectors, and tokenizers that need no download."""

import json
import string

import pytest
import transformers

LAYER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SWIN = {
    "model_type": "swin",
    "embed_dim": 8,
    "depths": [1] * 4,
    "num_heads": [1] * 4,
    "window_size": 2,
}
DETR = {
    "d_model": 32,
    "num_queries": 6,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 16 for half in ("encoder", "decoder")},
}
CLIP_WORDS = 2 * 27 + 2
CLIP_TEXT = {**LAYER, "vocab_size": CLIP_WORDS}
SAM_DECODER = {"hidden_size": 32, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 8}
SAM = {
    "vision_config": {
        **LAYER,
        "num_hidden_layers": 2,
        "mlp_dim": 16,
        "image_size": 64,
        "window_size": 3,
        "global_attn_indexes": [1],
        "output_channels": 32,
        "num_pos_feats": 16,
    },
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 64},
    "mask_decoder_config": SAM_DECODER,
}
GROUNDING_DINO = {
    **DETR,
    "backbone_config": {**SWIN, "out_indices": [2, 3, 4]},
    "text_config": {**LAYER, "model_type": "bert", "vocab_size": 1100},
    "max_text_len": 32,
    "decoder_layers": 2,
    "num_feature_levels": 3,
}
OWL = {
    "text_config": CLIP_TEXT,
    "vision_config": {**LAYER, "image_size": 48, "patch_size": 16},
    "projection_dim": 16,
}
SAM3_LAYER = {"hidden_size": 32, "num_attention_heads": 2}
SAM3_STACK = {**SAM3_LAYER, "num_layers": 1, "intermediate_size": 16}
WINDOWED_DETR = {
    "d_model": 32,
    "decoder_layers": 1,
    "decoder_ffn_dim": 16,
    "num_queries": 4,
    "group_detr": 2,
}

#: By model type: the class, and the config's values.
TINY = {
    "grounding-dino": ("GroundingDinoForObjectDetection", GROUNDING_DINO),
    "mm-grounding-dino": ("MMGroundingDinoForObjectDetection", GROUNDING_DINO),
    "owlvit": ("OwlViTForObjectDetection", OWL),
    "owlv2": ("Owlv2ForObjectDetection", OWL),
    "omdet-turbo": (
        "OmDetTurboForObjectDetection",
        {
            "backbone_config": {**SWIN, "out_indices": [2, 3, 4]},
            "text_config": {**CLIP_TEXT, "model_type": "clip_text_model", "hidden_size": 24},
            "apply_layernorm_after_vision_backbone": False,
            "image_size": 64,
            "encoder_in_channels": [16, 32, 64],
            "vision_features_channels": [16] * 3,
            "num_queries": 6,
            "decoder_num_layers": 1,
            "class_embed_dim": 24,
            "text_projection_in_dim": 24,
            "text_projection_out_dim": 24,
            **dict.fromkeys(
                """d_model encoder_hidden_dim decoder_hidden_dim task_encoder_hidden_dim
                encoder_dim_feedforward decoder_dim_feedforward""".split(),
                16,
            ),
        },
    ),
    "oneformer": (
        "OneFormerForUniversalSegmentation",
        {
            "backbone_config": {**SWIN, "out_indices": [1, 2, 3, 4]},
            "num_queries": 6,
            "encoder_layers": 1,
            "decoder_layers": 2,
            "query_dec_layers": 1,
            "train_num_points": 16,
            "text_encoder_num_layers": 1,
            "text_encoder_n_ctx": 2,
            "text_encoder_vocab_size": CLIP_WORDS,
            **dict.fromkeys(
                """conv_dim mask_dim hidden_dim text_encoder_width dim_feedforward
                encoder_feedforward_dim""".split(),
                64,
            ),
        },
    ),
    "sam": ("SamModel", SAM),
    "sam_hq": ("SamHQModel", SAM | {"mask_decoder_config": {**SAM_DECODER, "vit_dim": 16}}),
    "sam2": (
        "Sam2Model",
        {
            "vision_config": {
                "backbone_config": {
                    "model_type": "sam2_hiera_det_model",
                    "hidden_size": 8,
                    "image_size": [128, 128],
                    "blocks_per_stage": [1] * 4,
                    "embed_dim_per_stage": [8, 16, 32, 64],
                    "global_attention_blocks": [],
                },
                "backbone_channel_list": [64, 32, 16, 8],
                "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
                "fpn_hidden_size": 32,
            },
            "prompt_encoder_config": {"hidden_size": 32, "image_size": 128},
            "mask_decoder_config": SAM_DECODER,
        },
    ),
    "sam3": (
        "Sam3Model",
        {
            "vision_config": {
                "backbone_config": {
                    **LAYER,
                    "model_type": "sam3_vit_model",
                    "image_size": 56,
                    "pretrain_image_size": 28,
                    "window_size": 2,
                },
                "fpn_hidden_size": 32,
            },
            "text_config": {**CLIP_TEXT, "max_position_embeddings": 32},
            "geometry_encoder_config": SAM3_STACK,
            "detr_encoder_config": SAM3_STACK,
            "detr_decoder_config": {**SAM3_STACK, "num_queries": 5},
            "mask_decoder_config": SAM3_LAYER,
        },
    ),
    "yolos": ("YolosForObjectDetection", {**LAYER, "num_detection_tokens": 8}),
    "eomt": (
        "EomtForUniversalSegmentation",
        {
            "hidden_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_blocks": 1,
            "num_queries": 6,
            "image_size": 48,
            "train_num_points": 16,
        },
    ),
    "rf_detr": (
        "RfDetrForObjectDetection",
        {
            **WINDOWED_DETR,
            "backbone_config": {
                "model_type": "rf_detr_dinov2",
                "hidden_size": 16,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "image_size": 70,
                "num_windows": 2,
                "out_indices": [1, 2],
            },
        },
    ),
}


def tiny_config(kind, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    values = json.loads(json.dumps(TINY[kind][1] | changes))  # a config keeps and changes its dicts
    return transformers.AutoConfig.for_model(kind, **values)


def tiny_model(kind, **changes):
    config = tiny_config(kind, **changes)
    return getattr(transformers, TINY[kind][0])(config).eval()


def letter_tokenizer(kind, folder):
    """A tokenizer of the model's own class, for which each letter and each sign is a token."""
    folder.mkdir(parents=True, exist_ok=True)
    letters = string.ascii_lowercase
    if "dino" in kind:  # the model looks for BERT's ids
        known = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: "."}
        known |= dict(enumerate([*letters, *(f"##{letter}" for letter in letters)], start=200))
        words = (known.get(at, f"[unused{at}]") for at in range(1013))
        (folder / "vocab.txt").write_text("\n".join(words))
        return transformers.BertTokenizerFast.from_pretrained(folder)
    words = [*letters, ".", *(f"{sign}</w>" for sign in f"{letters}.")]
    words += ["<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({word: at for at, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    length = 16 if "owl" in kind else 77
    return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=length)
