//! The table of model families by `model_type`: config defaults, MoE expert form, decoder, and
//! support in transformers, vLLM, SGLang and mlx-lm. Add a similar model here.
//!
//! An entry names an engine only if `scripts/run sweep` verifies the family in that engine.

use super::ExpertForm;
use super::decoder::{
    ATTENTION, Activation, Decoder, FUSED_ATTENTION, FUSED_MLP, GEMMA_NORMS, GPT_OSS_MIXTURE,
    GRANITE_MIXTURE, GRANITE_SHARED_MLP, HEAD_NORMS, MIXTRAL_MIXTURE, MLP, NORMS, OUTPUT_NORMS,
    QUERY_KEY_NORMS, QWEN_MIXTURE, SHARED_EXPERT, SINKS, Sliding,
};
use super::description::{Family, Sglang, SplitExperts, Transformers, Vllm};
use super::mlx::MlxLoader;

pub(super) const UNKNOWN: Family = Family {
    model_types: &[],
    defaults: "{}",
    head: "lm_head",
    experts: ExpertForm::ONE_BY_ONE,
    renames: &[],
    transformers: None,
    vllm: None,
    sglang: None,
    mlx: None,
    decoder: None,
};

const QUANTIZED: Transformers = Transformers {
    must_dequantize: false,
    split_experts: SplitExperts::Joined,
    takes_cache_scales: true,
};
const UNSCALED_CACHE: Transformers = Transformers { takes_cache_scales: false, ..QUANTIZED };
const DEQUANTIZED: Transformers = Transformers { must_dequantize: true, ..QUANTIZED };
const NO_SPLIT_EXPERTS: Transformers =
    Transformers { split_experts: SplitExperts::Missed, ..QUANTIZED };
const ANY_EXPERTS: Vllm = Vllm {
    renames: &[],
    takes_split_experts: true,
    takes_fused_experts: true,
    takes_head: true,
    takes_cache_scales: true,
    keeps_module_names: true,
};
const SGLANG: Sglang = Sglang {
    renames: &[],
    takes_head: true,
    cache_scales: &["k_scale", "k_proj.k_scale", "k_proj.output_scale"],
    takes_packed_experts: false,
};

const FUSED_NAMES: Sglang =
    Sglang { renames: &[(".q_proj.", ".qkv_proj."), (".gate_proj.", ".gate_up_proj.")], ..SGLANG };
const NO_CACHE_SCALES: Sglang = Sglang { cache_scales: &[], ..SGLANG };
const PUBLISHED_EXPERTS: Vllm = Vllm { takes_fused_experts: false, ..ANY_EXPERTS };
const RENAMING: Vllm = Vllm { keeps_module_names: false, ..ANY_EXPERTS };

const IN_TRANSFORMERS: Family = Family { transformers: Some(QUANTIZED), ..UNKNOWN };
const IN_VLLM_TOO: Family = Family { vllm: Some(ANY_EXPERTS), ..IN_TRANSFORMERS };
const ONLY_DEQUANTIZED: Family = Family { transformers: Some(DEQUANTIZED), ..UNKNOWN };

pub(super) const MLX: MlxLoader = MlxLoader {
    experts: ExpertForm::SWITCH_MLP,
    renames: &[],
    prefixes: &[],
    offsets_norms: false,
    splits_shared_mlp: false,
    rope_scalings: &[],
    has_sliding_window: false,
    is_only_multimodal: false,
    layer_types: &[],
    needs: "{}",
    assumes: "{}",
};
const ROPE_SCALING_MLX: MlxLoader =
    MlxLoader { rope_scalings: &["linear", "llama3", "yarn", "longrope"], ..MLX };
const SLIDING_MLX: MlxLoader = MlxLoader { has_sliding_window: true, ..ROPE_SCALING_MLX };
const UNBIASED: &str = r#"{"attention_bias": false}"#;
/// Where mlx-lm puts the language model of a multimodal family.
const LANGUAGE_MODEL: &[(&str, &str)] =
    &[("model.language_model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")];

const ATTENTION_BIAS: &[&str] = &["attention_bias"];
const BIASES: &[&str] = &["attention_bias", "mlp_bias"];
const SLIDING_WINDOW: &[&str] = &["sliding_window"];
const SLIDING_LAYERS: &[&str] = &["sliding_window", "layer_types"];
const QWEN_SLIDING: &[&str] =
    &["sliding_window", "layer_types", "use_sliding_window", "max_window_layers"];
const DENSE_LAYERS: &[&str] = &["decoder_sparse_step", "mlp_only_layers"];
const GEMMA_OPTIONS: &[&str] =
    &["attention_bias", "query_pre_attn_scalar", "use_bidirectional_attention"];

const LLAMA: Decoder = Decoder {
    class: "LlamaForCausalLM",
    stands_alone: true,
    layer: &[NORMS, ATTENTION, MLP],
    dense_layer: None,
    activation: Activation::Silu,
    offsets_norms: false,
    scales_embeddings: false,
    sliding: Sliding::All,
    scalars: &[],
    options: &[],
};
const GEMMA2: Decoder = Decoder {
    class: "Gemma2ForCausalLM",
    layer: &[GEMMA_NORMS, OUTPUT_NORMS, ATTENTION, MLP],
    activation: Activation::Gelu,
    offsets_norms: true,
    scales_embeddings: true,
    sliding: Sliding::Periodic,
    scalars: &["final_logit_softcapping", "attn_logit_softcapping"],
    options: &[SLIDING_LAYERS, GEMMA_OPTIONS],
    ..LLAMA
};
const GRANITE: Decoder = Decoder {
    class: "GraniteForCausalLM",
    scalars: &[
        "attention_multiplier",
        "embedding_multiplier",
        "residual_multiplier",
        "logits_scaling",
    ],
    options: &[BIASES],
    ..LLAMA
};
const QWEN_VL: Decoder = Decoder { stands_alone: false, ..LLAMA };

const GRANITE_DEFAULTS: &str = r#"{"attention_multiplier": 1.0, "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0, "logits_scaling": 1.0}"#;
const GRANITE_MOE: Family = Family {
    experts: ExpertForm::GRANITE,
    renames: &[(".router.layer.weight", ".router.weight")],
    transformers: Some(NO_SPLIT_EXPERTS),
    vllm: Some(RENAMING),
    ..UNKNOWN
};
const FUSED: Family =
    Family { experts: ExpertForm::FUSED, transformers: Some(NO_SPLIT_EXPERTS), ..IN_VLLM_TOO };
const IN_VLLM_AS_PUBLISHED: Family = Family { vllm: Some(PUBLISHED_EXPERTS), ..IN_TRANSFORMERS };
const MIXTRAL: Family = Family {
    experts: ExpertForm::NUMBERED,
    renames: &[(".block_sparse_moe.", ".mlp.")],
    vllm: Some(PUBLISHED_EXPERTS),
    ..IN_TRANSFORMERS
};

pub(super) const FAMILIES: &[Family] = &[
    // Families with a known decoder: the built-in runner evaluates and calibrates these.
    Family {
        model_types: &["llama"],
        sglang: Some(FUSED_NAMES),
        mlx: Some(ROPE_SCALING_MLX),
        decoder: Some(Decoder { options: &[BIASES], ..LLAMA }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["mistral"],
        sglang: Some(FUSED_NAMES),
        defaults: r#"{"sliding_window": 4096, "max_position_embeddings": 131072}"#,
        mlx: Some(ROPE_SCALING_MLX),
        decoder: Some(Decoder { class: "MistralForCausalLM", options: &[SLIDING_WINDOW], ..LLAMA }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["ministral"],
        defaults: r#"{"sliding_window": 4096, "max_position_embeddings": 131072}"#,
        decoder: Some(Decoder {
            class: "MinistralForCausalLM",
            options: &[SLIDING_LAYERS],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["mixtral"],
        defaults: r#"{"rope_theta": 1000000.0, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2,
            "max_position_embeddings": 131072}"#,
        mlx: Some(MLX),
        decoder: Some(Decoder {
            class: "MixtralForCausalLM",
            layer: &[NORMS, ATTENTION, MIXTRAL_MIXTURE],
            options: &[SLIDING_WINDOW],
            ..LLAMA
        }),
        ..MIXTRAL
    },
    Family {
        model_types: &["qwen2"],
        sglang: Some(NO_CACHE_SCALES),
        defaults: r#"{"rope_theta": 10000.0, "use_sliding_window": false, "sliding_window": 4096,
            "max_position_embeddings": 32768, "qkv_bias": true}"#,
        mlx: Some(ROPE_SCALING_MLX),
        decoder: Some(Decoder {
            class: "Qwen2ForCausalLM",
            sliding: Sliding::Late,
            options: &[QWEN_SLIDING],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3"],
        sglang: Some(Sglang { cache_scales: &[], ..FUSED_NAMES }),
        defaults: r#"{"head_dim": 128, "use_sliding_window": false, "sliding_window": 4096,
            "max_position_embeddings": 32768}"#,
        mlx: Some(MlxLoader { assumes: UNBIASED, ..ROPE_SCALING_MLX }),
        decoder: Some(Decoder {
            class: "Qwen3ForCausalLM",
            layer: &[NORMS, HEAD_NORMS, ATTENTION, MLP],
            sliding: Sliding::Late,
            options: &[QWEN_SLIDING, ATTENTION_BIAS],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen2_moe"],
        defaults: r#"{"rope_theta": 10000.0, "use_sliding_window": false, "sliding_window": 4096,
            "max_position_embeddings": 32768, "moe_intermediate_size": 1408, "qkv_bias": true}"#,
        mlx: Some(MlxLoader {
            assumes: r#"{"norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": [],
                "qkv_bias": true, "tie_word_embeddings": false}"#,
            ..MLX
        }),
        decoder: Some(Decoder {
            class: "Qwen2MoeForCausalLM",
            layer: &[NORMS, ATTENTION, QWEN_MIXTURE, SHARED_EXPERT],
            dense_layer: Some(LLAMA.layer),
            sliding: Sliding::EarlyEven,
            options: &[QWEN_SLIDING, DENSE_LAYERS, &["norm_topk_prob", "qkv_bias"]],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_moe"],
        sglang: Some(NO_CACHE_SCALES),
        defaults: r#"{"use_sliding_window": false, "sliding_window": 4096, "norm_topk_prob": false,
            "max_position_embeddings": 32768, "moe_intermediate_size": 768}"#,
        mlx: Some(MlxLoader {
            needs: r#"{"decoder_sparse_step": 1, "mlp_only_layers": []}"#,
            assumes: UNBIASED,
            ..MLX
        }),
        decoder: Some(Decoder {
            class: "Qwen3MoeForCausalLM",
            layer: &[NORMS, HEAD_NORMS, ATTENTION, QWEN_MIXTURE],
            dense_layer: Some(&[NORMS, HEAD_NORMS, ATTENTION, MLP]),
            options: &[
                SLIDING_WINDOW,
                DENSE_LAYERS,
                ATTENTION_BIAS,
                &["use_sliding_window", "norm_topk_prob"],
            ],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"],
        defaults: r#"{"rope_theta": 1000000.0, "rms_norm_eps": 1e-5, "qkv_bias": true,
            "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 80,
            "max_position_embeddings": 32768}"#,
        mlx: Some(MLX),
        decoder: Some(Decoder {
            class: "Qwen2VLTextModel",
            sliding: Sliding::Late,
            options: &[QWEN_SLIDING],
            ..QWEN_VL
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_vl", "qwen3_vl_text"],
        defaults: r#"{"rope_theta": 500000.0, "head_dim": 128, "max_position_embeddings": 128000}"#,
        mlx: Some(MlxLoader { prefixes: LANGUAGE_MODEL, ..MLX }),
        decoder: Some(Decoder {
            class: "Qwen3VLTextModel",
            layer: &[NORMS, HEAD_NORMS, ATTENTION, MLP],
            options: &[ATTENTION_BIAS],
            ..QWEN_VL
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_vl_moe", "qwen3_vl_moe_text"],
        defaults: r#"{"rope_theta": 500000.0, "max_position_embeddings": 128000,
            "moe_intermediate_size": 1408}"#,
        experts: ExpertForm::FUSED.transposed(),
        vllm: Some(PUBLISHED_EXPERTS),
        mlx: Some(MlxLoader {
            prefixes: LANGUAGE_MODEL,
            needs: r#"{"norm_topk_prob": true}"#,
            ..MLX
        }),
        decoder: Some(Decoder {
            class: "Qwen3VLMoeTextModel",
            layer: &[NORMS, HEAD_NORMS, ATTENTION, QWEN_MIXTURE],
            dense_layer: Some(&[NORMS, HEAD_NORMS, ATTENTION, MLP]),
            options: &[DENSE_LAYERS, ATTENTION_BIAS],
            ..QWEN_VL
        }),
        ..FUSED
    },
    Family {
        model_types: &["gemma2"],
        defaults: r#"{"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "sliding_window_pattern": 2, "max_position_embeddings": 8192, "tie_word_embeddings": true,
            "hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0}"#,
        mlx: Some(MlxLoader {
            assumes: r#"{"tie_word_embeddings": true, "attention_bias": false,
                "use_bidirectional_attention": false}"#,
            ..MLX
        }),
        decoder: Some(GEMMA2),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["gemma3_text", "gemma3"],
        defaults: r#"{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "sliding_window_pattern": 6, "max_position_embeddings": 131072, "rope_theta": 1000000.0,
            "rope_local_base_freq": 10000.0, "tie_word_embeddings": true,
            "hidden_activation": "gelu_pytorch_tanh"}"#,
        mlx: Some(MlxLoader {
            assumes: r#"{"attention_bias": false, "final_logit_softcapping": null,
                "use_bidirectional_attention": false}"#,
            ..SLIDING_MLX
        }),
        decoder: Some(Decoder {
            class: "Gemma3ForCausalLM",
            layer: &[GEMMA_NORMS, OUTPUT_NORMS, HEAD_NORMS, ATTENTION, MLP],
            scalars: &["final_logit_softcapping"],
            options: &[
                SLIDING_LAYERS,
                GEMMA_OPTIONS,
                &["sliding_window_pattern", "rope_local_base_freq"],
            ],
            ..GEMMA2
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["phi3"],
        sglang: Some(SGLANG),
        defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096}"#,
        mlx: Some(MlxLoader { rope_scalings: &["longrope", "su"], ..MLX }),
        decoder: Some(Decoder {
            class: "Phi3ForCausalLM",
            layer: &[NORMS, FUSED_ATTENTION, FUSED_MLP],
            options: &[SLIDING_WINDOW, &["partial_rotary_factor"]],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["granite"],
        defaults: GRANITE_DEFAULTS,
        mlx: Some(ROPE_SCALING_MLX),
        decoder: Some(GRANITE),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["granitemoe"],
        defaults: GRANITE_DEFAULTS,
        mlx: Some(ROPE_SCALING_MLX),
        decoder: Some(Decoder {
            class: "GraniteMoeForCausalLM",
            layer: &[NORMS, ATTENTION, GRANITE_MIXTURE],
            options: &[ATTENTION_BIAS],
            ..GRANITE
        }),
        ..GRANITE_MOE
    },
    Family {
        model_types: &["gpt_oss"],
        defaults: r#"{"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2,
            "max_position_embeddings": 131072, "rope_theta": 150000.0, "rms_norm_eps": 1e-5,
            "attention_bias": true, "mlp_bias": true, "rope_parameters": {"rope_type": "yarn",
            "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096}}"#,
        experts: ExpertForm::INTERLEAVED,
        vllm: Some(Vllm { takes_split_experts: false, ..PUBLISHED_EXPERTS }),
        transformers: Some(NO_SPLIT_EXPERTS),
        mlx: Some(MlxLoader {
            experts: ExpertForm::STACKED,
            assumes: r#"{"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "tie_word_embeddings": false,
                "attention_bias": true}"#,
            ..SLIDING_MLX
        }),
        decoder: Some(Decoder {
            class: "GptOssForCausalLM",
            layer: &[NORMS, ATTENTION, SINKS, GPT_OSS_MIXTURE],
            activation: Activation::ClampedSilu,
            sliding: Sliding::Periodic,
            options: &[SLIDING_LAYERS, ATTENTION_BIAS, &["swiglu_alpha", "swiglu_limit"]],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["olmo2"],
        defaults: r#"{"rms_norm_eps": 1e-5}"#,
        mlx: Some(ROPE_SCALING_MLX),
        decoder: Some(Decoder {
            class: "Olmo2ForCausalLM",
            layer: &[OUTPUT_NORMS, QUERY_KEY_NORMS, ATTENTION, MLP],
            options: &[ATTENTION_BIAS],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["olmoe"],
        defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}"#,
        mlx: Some(MlxLoader { assumes: r#"{"clip_qkv": null}"#, ..ROPE_SCALING_MLX }),
        decoder: Some(Decoder {
            class: "OlmoeForCausalLM",
            layer: &[NORMS, QUERY_KEY_NORMS, ATTENTION, QWEN_MIXTURE],
            options: &[ATTENTION_BIAS, &["norm_topk_prob", "clip_qkv"]],
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["granitemoehybrid"],
        defaults: GRANITE_DEFAULTS,
        vllm: Some(Vllm { renames: &[(".mamba.", ".mixer.")], ..RENAMING }),
        mlx: Some(MlxLoader {
            splits_shared_mlp: true,
            layer_types: &[("linear_attention", "mamba"), ("full_attention", "attention")],
            needs: r#"{"position_embedding_type": "nope", "time_step_limit": [0.0, 1e30]}"#,
            ..MLX
        }),
        decoder: Some(Decoder {
            class: "GraniteMoeHybridForCausalLM",
            layer: &[NORMS, ATTENTION, GRANITE_MIXTURE, GRANITE_SHARED_MLP],
            dense_layer: Some(&[NORMS, ATTENTION, GRANITE_SHARED_MLP]),
            options: &[
                ATTENTION_BIAS,
                &["position_embedding_type", "layer_types", "layers_block_type"],
            ],
            ..GRANITE
        }),
        ..GRANITE_MOE
    },
    // Mixtures of experts that are published in another form than one by one.
    Family { model_types: &["granitemoeshared"], ..GRANITE_MOE },
    Family {
        model_types: &["llama4", "llama4_text"],
        experts: ExpertForm::FUSED.transposed(),
        transformers: Some(Transformers { split_experts: SplitExperts::Linear, ..UNSCALED_CACHE }),
        mlx: Some(MlxLoader {
            experts: ExpertForm::STACKED,
            is_only_multimodal: true,
            assumes: r#"{"num_experts_per_tok": 1, "tie_word_embeddings": false}"#,
            ..ROPE_SCALING_MLX
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["gemma4", "gemma4_text"],
        transformers: Some(Transformers { takes_cache_scales: false, ..NO_SPLIT_EXPERTS }),
        mlx: Some(MlxLoader {
            experts: ExpertForm::SWITCH_GLU,
            prefixes: LANGUAGE_MODEL,
            ..SLIDING_MLX
        }),
        ..FUSED
    },
    Family { model_types: &["mistral4"], transformers: None, mlx: Some(ROPE_SCALING_MLX), ..FUSED },
    Family { model_types: &["granitemoe_swa"], ..FUSED },
    Family { model_types: &["inkling_text"], vllm: None, ..FUSED },
    Family { model_types: &["aria", "aria_text"], experts: ExpertForm::ARIA, vllm: None, ..FUSED },
    Family { model_types: &["dbrx"], experts: ExpertForm::DBRX, vllm: None, ..FUSED },
    Family { model_types: &["jetmoe"], experts: ExpertForm::GRANITE, vllm: None, ..FUSED },
    // Mixtures of experts that are published one by one.
    Family {
        model_types: &["phimoe"],
        renames: &[
            (".block_sparse_moe.gate.weight", ".mlp.router.weight"),
            (".block_sparse_moe.", ".mlp."),
        ],
        transformers: Some(DEQUANTIZED),
        vllm: Some(Vllm { takes_fused_experts: false, ..RENAMING }),
        ..MIXTRAL
    },
    Family { model_types: &["minimax"], vllm: None, ..MIXTRAL },
    Family {
        model_types: &["minimax_m2"],
        vllm: Some(Vllm { takes_fused_experts: false, ..RENAMING }),
        mlx: Some(MlxLoader { needs: r#"{"shared_intermediate_size": 0}"#, ..MLX }),
        ..MIXTRAL
    },
    Family {
        model_types: &["lfm2_moe"],
        vllm: Some(Vllm { takes_cache_scales: false, ..PUBLISHED_EXPERTS }),
        renames: &[],
        mlx: Some(MlxLoader {
            renames: &[
                ("feed_forward.w1.", "feed_forward.gate_proj."),
                ("feed_forward.w3.", "feed_forward.up_proj."),
                ("feed_forward.w2.", "feed_forward.down_proj."),
            ],
            ..MLX
        }),
        ..MIXTRAL
    },
    Family {
        model_types: &["deepseek_v2"],
        mlx: Some(MlxLoader {
            rope_scalings: &["yarn"],
            needs: r#"{"rope_scaling": {"type": "yarn", "factor": 1.0}}"#,
            assumes: r#"{"norm_topk_prob": false, "tie_word_embeddings": false}"#,
            ..MLX
        }),
        ..IN_VLLM_AS_PUBLISHED
    },
    Family {
        model_types: &["deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"],
        sglang: Some(Sglang {
            renames: &[(".gate_proj.", ".gate_up_proj.")],
            takes_packed_experts: true,
            ..NO_CACHE_SCALES
        }),
        mlx: Some(ROPE_SCALING_MLX),
        ..IN_VLLM_AS_PUBLISHED
    },
    Family {
        model_types: &["qwen3_next"],
        vllm: Some(Vllm { takes_head: false, ..ANY_EXPERTS }),
        sglang: Some(Sglang { cache_scales: &["k_proj.k_scale"], ..SGLANG }),
        mlx: Some(MlxLoader { offsets_norms: true, ..ROPE_SCALING_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
        sglang: Some(Sglang {
            cache_scales: &["k_scale", "k_proj.k_scale"],
            takes_head: false,
            takes_packed_experts: true,
            ..SGLANG
        }),
        mlx: Some(MlxLoader {
            prefixes: LANGUAGE_MODEL,
            offsets_norms: true,
            is_only_multimodal: true,
            ..ROPE_SCALING_MLX
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["nemotron_h"],
        mlx: Some(MlxLoader { experts: ExpertForm::SWITCH_FC, ..MLX }),
        ..IN_VLLM_AS_PUBLISHED
    },
    Family {
        model_types: &["afmoe"],
        mlx: Some(MlxLoader { experts: ExpertForm::STACKED, ..SLIDING_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["dots1"],
        mlx: Some(MlxLoader { experts: ExpertForm::STACKED, ..ROPE_SCALING_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["hy_v3"],
        renames: &[(".mlp.shared_mlp.", ".mlp.shared_experts.")],
        ..IN_VLLM_AS_PUBLISHED
    },
    Family {
        model_types: &["laguna"],
        renames: &[(".mlp.shared_expert.", ".mlp.shared_experts.")],
        ..IN_TRANSFORMERS
    },
    // Other families that need special handling.
    Family {
        model_types: &["apertus"],
        mlx: Some(MlxLoader {
            needs: r#"{"mlp_bias": false, "post_norm": false, "qk_norm": true}"#,
            ..ROPE_SCALING_MLX
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["cohere2"],
        defaults: r#"{"sliding_window_pattern": 4}"#,
        mlx: Some(MlxLoader { has_sliding_window: true, ..MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["lfm2"],
        vllm: Some(Vllm { takes_cache_scales: false, ..ANY_EXPERTS }),
        mlx: Some(MLX),
        ..IN_TRANSFORMERS
    },
    Family {
        model_types: &["exaone_moe"],
        vllm: Some(Vllm { takes_head: false, ..RENAMING }),
        ..IN_TRANSFORMERS
    },
    Family { model_types: &["paligemma"], vllm: Some(RENAMING), ..IN_TRANSFORMERS },
    Family { model_types: &["opt"], transformers: Some(UNSCALED_CACHE), ..IN_VLLM_TOO },
    Family {
        model_types: &["gemma4_unified", "gemma4_unified_text"],
        transformers: Some(UNSCALED_CACHE),
        ..UNKNOWN
    },
    Family { model_types: &["gpt_neox"], renames: &[("embed_out.", "lm_head.")], ..IN_VLLM_TOO },
    Family { model_types: &["mamba", "falcon_mamba"], mlx: Some(MLX), ..ONLY_DEQUANTIZED },
    Family {
        model_types: &["falcon", "gpt_bigcode", "mamba2", "mt5", "nanochat", "t5", "umt5"],
        ..ONLY_DEQUANTIZED
    },
    Family { model_types: &["bert"], head: "cls.predictions.decoder", ..IN_TRANSFORMERS },
    Family {
        model_types: &["roberta", "xlm-roberta", "camembert", "mpnet"],
        head: "lm_head.decoder",
        ..IN_TRANSFORMERS
    },
    Family { model_types: &["distilbert"], head: "vocab_projector", ..IN_TRANSFORMERS },
    Family { model_types: &["albert"], head: "predictions.decoder", ..IN_TRANSFORMERS },
    Family { model_types: &["modernbert"], head: "decoder", ..ONLY_DEQUANTIZED },
    Family { model_types: &["whisper"], head: "proj_out", ..IN_TRANSFORMERS },
    Family {
        model_types: &["vit"],
        renames: &[
            ("encoder.layer.", "layers."),
            (".attention.attention.query.", ".attention.q_proj."),
            (".attention.attention.key.", ".attention.k_proj."),
            (".attention.attention.value.", ".attention.v_proj."),
            (".attention.output.dense.", ".attention.o_proj."),
            (".intermediate.dense.", ".mlp.fc1."),
            (".output.dense.", ".mlp.fc2."),
        ],
        ..IN_TRANSFORMERS
    },
    // Families that need only the general name rules.
    Family {
        model_types: &["mellum", "ministral3", "olmo3"],
        mlx: Some(SLIDING_MLX),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["ernie4_5", "internlm3", "iquestcoder", "seed_oss", "smollm3"],
        mlx: Some(ROPE_SCALING_MLX),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &[
            "cohere",
            "gemma",
            "glm4",
            "glm4_moe",
            "helium",
            "hunyuan_v1_dense",
            "llava",
            "mistral3",
            "nemotron",
            "phi",
            "stablelm",
            "starcoder2",
        ],
        mlx: Some(MLX),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &[
            "arcee",
            "axk1",
            "cohere2_moe",
            "cohere2_vision",
            "cwm",
            "ernie4_5_moe",
            "exaone4",
            "exaone4_5",
            "flex_olmo",
            "glm",
            "glm4v_moe",
            "glm4v_moe_text",
            "granite_swa",
            "hunyuan_v1_moe",
            "hyperclovax",
            "idefics3",
            "internvl",
            "jais2",
            "kolibri1",
            "minicpm_ocr",
            "minicpmv4_6",
            "minicpmv4_7",
            "olmo",
            "persimmon",
            "smolvlm",
            "solar_open",
            "youtu",
        ],
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &[
            "aya_vision",
            "bamba",
            "bart",
            "beam",
            "bloom",
            "falcon_h1",
            "flint",
            "fuyu",
            "glm4v",
            "glm4v_text",
            "gptj",
            "granite_docling",
            "granite_docling_text",
            "jamba",
            "lfm2_vl",
            "llava_next",
            "llava_next_video",
            "llava_onevision",
            "mimo_v2_flash",
            "minicpm3",
            "mllama",
            "mllama_text_model",
            "moss_transcribe_diarize",
            "mpt",
            "qwen4_moe",
            "qwen4_moe_text",
        ],
        ..IN_TRANSFORMERS
    },
];
