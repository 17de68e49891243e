"""Configs for the families that run from an MLX conversion. They get mlx-lm's random weights."""

from support.tiny_cases import BASE, LATENT, ROUTED

# fmt: off
MOE = dict(intermediate_size=128, moe_intermediate_size=64, num_experts=16, norm_topk_prob=True)
WINDOWED = dict(layer_types=["sliding_attention", "full_attention", "sliding_attention"],
                sliding_window=8, head_dim=64)
MAMBA = dict(mamba_d_state=16, mamba_d_conv=4, mamba_expand=2, mamba_conv_bias=True,
             mamba_proj_bias=False, tie_word_embeddings=True)
BAILING = MOE | dict(num_shared_experts=1, first_k_dense_replace=1, n_group=1, topk_group=1,
                     routed_scaling_factor=2.5, score_function="sigmoid", use_qk_norm=True)
KIMI = MOE | LATENT | dict(
    head_dim=32, num_experts_per_tok=None, num_experts_per_token=12, num_shared_experts=1,
    first_k_dense_replace=1, mla_use_nope=True, linear_attn_config=dict(
        kda_layers=[1, 3], full_attn_layers=[2], num_heads=4, head_dim=64,
        short_conv_kernel_size=4))
SPARSE = ROUTED | LATENT | dict(index_n_heads=24, index_head_dim=64, index_topk=8)
MISTRAL4 = ROUTED | LATENT | dict(routed_scaling_factor=1.0, rope_parameters=dict(
    rope_type="yarn", rope_theta=10000.0, factor=8.0, original_max_position_embeddings=8,
    beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1))
GEMMA4 = MOE | WINDOWED | dict(
    num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, head_dim=32,
    global_head_dim=128, num_global_key_value_heads=1, attention_k_eq_v=True, top_k_experts=4,
    enable_moe_block=True, num_kv_shared_layers=0, hidden_size_per_layer_input=0,
    use_double_wide_mlp=False, tie_word_embeddings=True, final_logit_softcapping=30.0)


def wrapped(model_type, text):
    """A multimodal config, with its language model's inside."""
    return dict(text_config=BASE | text | dict(model_type=model_type))


OTHERS = {
    "qwen2_moe": dict(intermediate_size=128, num_experts=16, moe_intermediate_size=64,
                      shared_expert_intermediate_size=64),
    "phimoe": dict(intermediate_size=64, num_local_experts=16, num_experts_per_tok=2,
                   original_max_position_embeddings=4096, rope_scaling=dict(
                       type="longrope", short_factor=[2.0] * 16, long_factor=[2.0] * 16,
                       short_mscale=1.2, long_mscale=1.2)),
    "lfm2_moe": dict(intermediate_size=128, moe_intermediate_size=64, num_experts=16,
                     norm_topk_prob=True, use_expert_bias=True, num_dense_layers=1, norm_eps=1e-5,
                     conv_bias=False, conv_L_cache=3, tie_word_embeddings=True,
                     layer_types=["conv", "full_attention", "conv"]),
    "nemotron_h": dict(num_hidden_layers=4, hybrid_override_pattern="ME*E", intermediate_size=64,
                       attention_bias=False, mamba_num_heads=4, mamba_head_dim=32, n_groups=2,
                       mamba_proj_bias=False, ssm_state_size=32, conv_kernel=4, mlp_bias=False,
                       layer_norm_epsilon=1e-5, use_bias=False, use_conv_bias=True, head_dim=32,
                       moe_intermediate_size=64, moe_shared_expert_intermediate_size=64,
                       n_routed_experts=16, n_shared_experts=1, n_group=1, topk_group=1,
                       norm_topk_prob=True, routed_scaling_factor=2.5),
    "deepseek_v32": SPARSE,
    "longcat_flash": LATENT | dict(
        attention_method="MLA", zero_expert_type="identity", zero_expert_num=2, num_layers=2,
        ffn_hidden_size=128, expert_ffn_hidden_size=64, moe_topk=4, n_routed_experts=16,
        routed_scaling_factor=2.0, mla_scale_q_lora=True, mla_scale_kv_lora=True,
        attention_bias=False, num_hidden_layers=None),
    "minimax": dict(intermediate_size=64, num_local_experts=16, shared_intermediate_size=0,
                    head_dim=64, rotary_dim=32),
    "qwen3_next": dict(num_hidden_layers=4, intermediate_size=128, linear_num_value_heads=4,
                       linear_num_key_heads=2, linear_key_head_dim=32, linear_value_head_dim=32,
                       linear_conv_kernel_dim=4, num_experts=16, decoder_sparse_step=1,
                       shared_expert_intermediate_size=64, mlp_only_layers=[], head_dim=64,
                       moe_intermediate_size=64, partial_rotary_factor=0.25, norm_topk_prob=True),
    "Klear": MOE | dict(attention_bias=False, mlp_only_layers=[], decoder_sparse_step=1,
                        n_shared_experts=1),
    "afmoe": MOE | WINDOWED | dict(num_dense_layers=1, num_shared_experts=1),
    "bailing_hybrid": BAILING | LATENT | dict(layer_group_size=3, group_norm_size=2, head_dim=64),
    "bailing_moe": BAILING,
    "bailing_moe_linear": BAILING | dict(layer_group_size=3, group_norm_size=2),
    "bailing_moe_v3": BAILING | LATENT | dict(layer_group_size=3, head_dim=64,
                                              moe_shared_expert_intermediate_size=64),
    "deepseek": ROUTED | dict(norm_topk_prob=False),
    "dots1": ROUTED | dict(routed_scaling_factor=2.5),
    "exaone_moe": MOE | WINDOWED | dict(num_shared_experts=1, is_moe_layer=[False, True, True]),
    "gemma4": wrapped("gemma4_text", GEMMA4),
    "gemma4_text": GEMMA4 | dict(num_kv_shared_layers=2),
    "glm_moe_dsa": SPARSE | dict(
        routed_scaling_factor=2.5, topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1,
        rope_parameters=dict(rope_type="default", rope_theta=10000.0)),
    "granitemoehybrid": MAMBA | dict(
        layer_types=["mamba", "attention", "mamba"], intermediate_size=64, num_local_experts=16,
        shared_intermediate_size=64, mamba_n_heads=8, mamba_d_head=32, mamba_n_groups=1,
        attention_bias=False, embedding_multiplier=3.0, attention_multiplier=0.25,
        logits_scaling=1.5, residual_multiplier=0.22, position_embedding_type="nope",
        time_step_limit=[0.0, 100.0]),
    "hunyuan": dict(intermediate_size=64, num_experts=16, moe_topk=4, num_shared_expert=1,
                    attention_bias=False, use_mixed_mlp_moe=True, use_qk_norm=True, use_cla=True,
                    cla_share_factor=2,
                    rope_scaling=dict(type="dynamic", alpha=1000.0, factor=1.0)),
    "jamba": MAMBA | dict(num_hidden_layers=4, intermediate_size=64, num_experts=16,
                          attn_layer_offset=2, attn_layer_period=4, expert_layer_offset=1,
                          expert_layer_period=2, mamba_dt_rank=32),
    "kimi_k25": wrapped("kimi_k2", ROUTED | LATENT),
    "kimi_linear": KIMI | dict(model_max_length=163840, q_lora_rank=None),
    "kimi_vl": wrapped("deepseek_v3", ROUTED | LATENT),
    "laguna": MOE | WINDOWED | dict(mlp_layer_types=["dense", "sparse", "sparse"],
                                    shared_expert_intermediate_size=64),
    "llama4": wrapped("llama4_text", dict(
        num_hidden_layers=4, attention_chunk_size=16, head_dim=32, interleave_moe_layer_step=1,
        intermediate_size=64, intermediate_size_mlp=128, num_local_experts=16, rope_scaling=None,
        num_experts_per_tok=1, use_qk_norm=True, attention_bias=False)),
    "mellum": MOE | WINDOWED | dict(rope_parameters={
        kind: dict(rope_type="default", rope_theta=10000.0) for kind in WINDOWED["layer_types"]}),
    "mimo_v2_flash": ROUTED | dict(
        hybrid_layer_pattern=[0, 1, 1], moe_layer_freq=[0, 1, 1], add_swa_attention_sink_bias=True,
        add_full_attention_sink_bias=False, sliding_window_size=8, routed_scaling_factor=1.0,
        topk_method="noaux_tc", scoring_func="sigmoid", layernorm_epsilon=1e-5, head_dim=64,
        v_head_dim=32, swa_rope_theta=10000.0, swa_num_attention_heads=4, swa_head_dim=64,
        swa_num_key_value_heads=4, swa_v_head_dim=32, partial_rotary_factor=0.5),
    "mistral3": wrapped("mistral4", MISTRAL4),
    "mistral4": MISTRAL4,
    "phixtral": dict(num_vocab=320, model_dim=128, num_heads=4, num_layers=3, num_local_experts=16),
    "qwen3_vl_moe": wrapped("qwen3_vl_moe_text", MOE | dict(
        head_dim=64, decoder_sparse_step=1, mlp_only_layers=[])),
    "solar_open": ROUTED | dict(head_dim=64, routed_scaling_factor=1.0, partial_rotary_factor=1.0),
    "step3p5": dict(intermediate_size=128, moe_intermediate_size=64, moe_num_experts=16,
                    moe_top_k=12, num_experts_per_tok=None, share_expert_dim=64,
                    num_attention_groups=4, num_key_value_heads=None) | WINDOWED,
}
# fmt: on


def config_of(name, **changes):
    config = BASE | OTHERS[name] | {"model_type": name} | changes
    return {key: value for key, value in config.items() if value is not None}
