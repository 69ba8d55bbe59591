"""A tiny random model of any causal architecture in transformers, made by shrinking its config's sizes."""

import dataclasses
import re

import torch

from tests.models.tiny import VOCABULARY, transformers

KINDS = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 40_000_000
# The first pattern that matches a whole field's name gives its value.
_SIZES = {
    r"vocab_size(_per_layer_input)?|(text|audio|unpadded)_vocab_size": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_(dim|size)|word_embed_proj_dim|lru_width": 64,
    r"(input|output)_embedding_size|attention_hidden_size|dim|out_hidden_size|mm_embed_dim": 64,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|d_inner|n_inner|feed_forward_size|dim_ff": 128,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|depth|num_blocks": 4,
    r"num_attention_heads|n_heads?|num_heads|(num_)?(de|en)coder_attention_heads|attention_heads": 4,
    r"\w*num_(key_value|kv|key|value)_heads|num_global_key_value_heads|kv_n_heads|swa_num_attention_heads": 4,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"\w*head_dim|d_head|dim_head|kv_channels|attention_head_size|hidden_size_per_layer_input": 16,
    r"\w*lora_rank|moe_latent_size": 32,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk?|moe_top_k|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_?groups|first_k_dense_replace": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|pad_token_id": 0,
    r"(bos|eos|decoder_start)_token_id": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_d_state|ssm_state_size|state_size|(mamba_)?chunk_size": 16,
    r"mamba_d_ssm": 128,
    r"initializer_range|init_std": 0.1,
}
_HEADS = {"head_dim": 16}
_PER_LAYER = {"global_head_dim": 32, "num_global_key_value_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 32}
_PATCHES = {"hidden_size_global": 64}
# What the patterns cannot know, by the type of a config or of a config within it.
_OWN = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), _HEADS),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _PER_LAYER),
    **dict.fromkeys(("blt_local_encoder", "blt_local_decoder"), _PATCHES),
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [2, 2, 4]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 4, "ngram_vocab_size_base": 128},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6, "n_mamba_heads": 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(kind):
    default, settings = vars(kind()), {}
    for name in (field.name for field in dataclasses.fields(kind)):
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value := default.get(name), transformers.PreTrainedConfig):
            settings[name] = _shrunk(type(value))
        elif size is not None and type(value) in (int, float) and name != "qk_head_dim":
            settings[name] = size
    if "is_decoder" in default:
        settings["is_decoder"] = True
    return kind(**settings | _OWN.get(kind.model_type, {}))


def config_of(kind):
    return _shrunk(transformers.CONFIG_MAPPING[kind])


def model_of(kind):
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config_of(kind)).num_parameters()
    assert size < _MOST_PARAMETERS, f"it still has {size} parameters"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(kind), dtype=torch.float32).eval()
    for x in model.parameters():
        if x.is_floating_point() and not x.any():  # or a layer that is lost might not show
            x.data.normal_(std=0.1)
    return model
