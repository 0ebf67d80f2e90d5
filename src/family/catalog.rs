//! Every family, as data. This is the one file to change for a model that is like one of these.
//!
//! An entry names an engine only if `scripts/run sweep` finds the family right in it.

use super::Form;
use super::decoder::{
    ATTENTION, Decoder, FUSED_ATTENTION, FUSED_MLP, GPT_OSS_MIXTURE, GPT_OSS_NORMS,
    GRANITE_MIXTURE, HEAD_NORMS, MIXTRAL_MIXTURE, MLP, NORMS, QWEN_MIXTURE, SANDWICH_NORMS,
    SHARED_EXPERT, SINKS,
};
use super::description::{Family, SplitExperts, Transformers, Vllm};
use super::ggml::{Ggml, Head, RopeTables};
use super::mlx::Mlx;

pub(super) const UNKNOWN: Family = Family {
    model_types: &[],
    defaults: "{}",
    head: "lm_head",
    experts: Form::ONE_BY_ONE,
    renames: &[],
    transformers: None,
    vllm: None,
    sglang: false,
    mlx: None,
    decoder: None,
};

const PACKED: Transformers =
    Transformers { must_dequantize: false, split_experts: SplitExperts::Joined };
const DEQUANTIZED: Transformers = Transformers { must_dequantize: true, ..PACKED };
const NO_SPLIT_EXPERTS: Transformers =
    Transformers { split_experts: SplitExperts::Missed, ..PACKED };
const ANY_EXPERTS: Vllm = Vllm { takes_split_experts: true, takes_fused_experts: true };
const PUBLISHED_EXPERTS: Vllm = Vllm { takes_fused_experts: false, ..ANY_EXPERTS };

const IN_TRANSFORMERS: Family = Family { transformers: Some(PACKED), ..UNKNOWN };
const IN_VLLM_TOO: Family = Family { vllm: Some(ANY_EXPERTS), ..IN_TRANSFORMERS };
const EVERYWHERE: Family = Family { mlx: Some(MLX), ..IN_VLLM_TOO };

pub(super) const MLX: Mlx = Mlx {
    experts: Form::SWITCH_MLP,
    renames: &[],
    prefixes: &[],
    offsets_norms: false,
    splits_shared_mlp: false,
    rope_scalings: &[],
    has_windows: false,
    layer_types: &[],
    needs: "{}",
    assumes: "{}",
};
const SCALED_MLX: Mlx = Mlx { rope_scalings: &["linear", "llama3", "yarn", "longrope"], ..MLX };
const WINDOWED_MLX: Mlx = Mlx { has_windows: true, ..SCALED_MLX };
const UNBIASED: &str = r#"{"attention_bias": false}"#;
/// Where mlx-lm puts the language model of a multimodal family.
const LANGUAGE_MODEL: &[(&str, &str)] =
    &[("model.language_model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")];
const LFM_NAMES: &[(&str, &str)] = &[
    ("feed_forward.w1.", "feed_forward.gate_proj."),
    ("feed_forward.w3.", "feed_forward.up_proj."),
    ("feed_forward.w2.", "feed_forward.down_proj."),
];

const GGML: Ggml = Ggml {
    architecture: "llama",
    rotates_neighbours: false,
    biases: &[],
    head: Head::Optional,
    has_windows: false,
    rope_tables: RopeTables::None,
    truncates_yarn: true,
    has_square_queries: false,
    applies_scales: false,
    depth_with_stream_scale: None,
    assumes: "{}",
};
const LLAMA_GGML: Ggml = Ggml {
    rotates_neighbours: true,
    biases: &["attn", "ffn"],
    rope_tables: RopeTables::Any,
    applies_scales: true,
    ..GGML
};
const QWEN2_GGML: Ggml = Ggml {
    architecture: "qwen2",
    biases: &["attn_q", "attn_k", "attn_v"],
    has_square_queries: true,
    ..GGML
};

const LLAMA: Decoder = Decoder {
    class: "LlamaForCausalLM",
    layer: &[NORMS, ATTENTION, MLP],
    activation: &["silu", "swish"],
    offsets_norms: false,
    scalars: &[],
    ggml: LLAMA_GGML,
};
const GEMMA2: Decoder = Decoder {
    class: "Gemma2ForCausalLM",
    layer: &[SANDWICH_NORMS, ATTENTION, MLP],
    activation: &["gelu_pytorch_tanh"],
    offsets_norms: true,
    scalars: &[
        ("final_logit_softcapping", "final_logit_softcapping"),
        ("attn_logit_softcapping", "attn_logit_softcapping"),
    ],
    ggml: Ggml {
        architecture: "gemma2",
        head: Head::Never,
        has_windows: true,
        depth_with_stream_scale: Some(46),
        assumes: r#"{"use_bidirectional_attention": false}"#,
        ..GGML
    },
};
const GRANITE: Decoder = Decoder {
    class: "GraniteForCausalLM",
    scalars: &[
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ],
    ggml: Ggml { architecture: "granite", applies_scales: false, ..LLAMA_GGML },
    ..LLAMA
};
const GRANITE_DEFAULTS: &str = r#"{"attention_multiplier": 1.0, "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0, "logits_scaling": 1.0, "use_sliding_window": false}"#;
const GRANITE_MOE: Family = Family {
    experts: Form::GRANITE,
    renames: &[(".router.layer.weight", ".router.weight")],
    transformers: Some(NO_SPLIT_EXPERTS),
    ..IN_VLLM_TOO
};
const MIXTRAL: Family = Family {
    experts: Form::NUMBERED,
    renames: &[(".block_sparse_moe.", ".mlp.")],
    vllm: Some(PUBLISHED_EXPERTS),
    ..IN_TRANSFORMERS
};

pub(super) const FAMILIES: &[Family] = &[
    // Those whose wiring is known, which GGUF needs.
    Family {
        model_types: &["llama"],
        defaults: r#"{"use_sliding_window": false}"#,
        sglang: true,
        mlx: Some(WINDOWED_MLX),
        decoder: Some(LLAMA),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["mistral"],
        defaults: r#"{"sliding_window": 4096, "max_position_embeddings": 131072}"#,
        sglang: true,
        mlx: Some(WINDOWED_MLX),
        decoder: Some(Decoder { class: "MistralForCausalLM", ..LLAMA }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["mixtral"],
        defaults: r#"{"rope_theta": 1000000.0, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2}"#,
        mlx: Some(MLX),
        decoder: Some(Decoder {
            class: "MixtralForCausalLM",
            layer: &[NORMS, ATTENTION, MIXTRAL_MIXTURE],
            ggml: Ggml { biases: &["attn"], ..LLAMA_GGML },
            ..LLAMA
        }),
        ..MIXTRAL
    },
    Family {
        model_types: &["qwen2"],
        defaults: r#"{"rope_theta": 10000.0, "use_sliding_window": false}"#,
        sglang: true,
        mlx: Some(SCALED_MLX),
        decoder: Some(Decoder { class: "Qwen2ForCausalLM", ggml: QWEN2_GGML, ..LLAMA }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3"],
        defaults: r#"{"head_dim": 128, "use_sliding_window": false}"#,
        sglang: true,
        mlx: Some(Mlx { assumes: UNBIASED, ..SCALED_MLX }),
        decoder: Some(Decoder {
            class: "Qwen3ForCausalLM",
            layer: &[NORMS, HEAD_NORMS, ATTENTION, MLP],
            ggml: Ggml { architecture: "qwen3", applies_scales: true, ..GGML },
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen2_moe"],
        defaults: r#"{"rope_theta": 10000.0, "use_sliding_window": false, "moe_intermediate_size": 1408}"#,
        mlx: Some(Mlx {
            assumes: r#"{"norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": [],
                "qkv_bias": true, "tie_word_embeddings": false}"#,
            ..MLX
        }),
        decoder: Some(Decoder {
            class: "Qwen2MoeForCausalLM",
            layer: &[NORMS, ATTENTION, QWEN_MIXTURE, SHARED_EXPERT],
            ggml: Ggml {
                architecture: "qwen2moe",
                head: Head::Always,
                assumes: r#"{"norm_topk_prob": false}"#,
                ..QWEN2_GGML
            },
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_moe"],
        defaults: r#"{"use_sliding_window": false, "norm_topk_prob": false, "moe_intermediate_size": 768}"#,
        mlx: Some(Mlx {
            needs: r#"{"decoder_sparse_step": 1, "mlp_only_layers": []}"#,
            assumes: UNBIASED,
            ..MLX
        }),
        decoder: Some(Decoder {
            class: "Qwen3MoeForCausalLM",
            layer: &[NORMS, HEAD_NORMS, ATTENTION, QWEN_MIXTURE],
            ggml: Ggml {
                architecture: "qwen3moe",
                applies_scales: true,
                assumes: r#"{"norm_topk_prob": true}"#,
                ..GGML
            },
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["gemma2"],
        defaults: r#"{"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "sliding_window_pattern": 2, "max_position_embeddings": 8192, "tie_word_embeddings": true,
            "hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0}"#,
        mlx: Some(Mlx {
            assumes: r#"{"tie_word_embeddings": true, "attention_bias": false}"#,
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
        mlx: Some(Mlx {
            assumes: r#"{"attention_bias": false, "final_logit_softcapping": null}"#,
            ..WINDOWED_MLX
        }),
        decoder: Some(Decoder {
            class: "Gemma3ForCausalLM",
            layer: &[SANDWICH_NORMS, HEAD_NORMS, ATTENTION, MLP],
            scalars: &[("final_logit_softcapping", "final_logit_softcapping")],
            ggml: Ggml {
                architecture: "gemma3",
                head: Head::Optional,
                depth_with_stream_scale: Some(62),
                ..GEMMA2.ggml
            },
            ..GEMMA2
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["phi3"],
        defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}"#,
        mlx: Some(Mlx { rope_scalings: &["linear", "longrope", "su"], ..MLX }),
        decoder: Some(Decoder {
            class: "Phi3ForCausalLM",
            layer: &[NORMS, FUSED_ATTENTION, FUSED_MLP],
            ggml: Ggml {
                architecture: "phi3",
                rope_tables: RopeTables::ShortAndLong,
                has_square_queries: true,
                ..GGML
            },
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["granite"],
        defaults: GRANITE_DEFAULTS,
        mlx: Some(SCALED_MLX),
        decoder: Some(GRANITE),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["granitemoe"],
        defaults: GRANITE_DEFAULTS,
        mlx: Some(SCALED_MLX),
        decoder: Some(Decoder {
            class: "GraniteMoeForCausalLM",
            layer: &[NORMS, ATTENTION, GRANITE_MIXTURE],
            ggml: Ggml { architecture: "granitemoe", biases: &["attn"], ..GRANITE.ggml },
            ..GRANITE
        }),
        ..GRANITE_MOE
    },
    Family {
        model_types: &["gpt_oss"],
        defaults: r#"{"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2,
            "max_position_embeddings": 131072, "rope_theta": 150000.0, "rms_norm_eps": 1e-5}"#,
        experts: Form::INTERLEAVED,
        vllm: Some(Vllm { takes_split_experts: false, ..PUBLISHED_EXPERTS }),
        transformers: Some(NO_SPLIT_EXPERTS),
        mlx: Some(Mlx {
            experts: Form::STACKED,
            assumes: r#"{"swiglu_limit": 7.0, "tie_word_embeddings": false, "attention_bias": true}"#,
            ..WINDOWED_MLX
        }),
        decoder: Some(Decoder {
            class: "GptOssForCausalLM",
            layer: &[GPT_OSS_NORMS, ATTENTION, SINKS, GPT_OSS_MIXTURE],
            ggml: Ggml {
                architecture: "gpt-oss",
                biases: &["attn", "ffn"],
                head: Head::Always,
                has_windows: true,
                truncates_yarn: false,
                assumes: r#"{"swiglu_limit": 7.0, "attention_bias": true}"#,
                ..GGML
            },
            ..LLAMA
        }),
        ..IN_VLLM_TOO
    },
    // Mixtures of experts, by the form that they are published in.
    Family { model_types: &["granitemoeshared"], ..GRANITE_MOE },
    Family {
        model_types: &["granitemoehybrid"],
        mlx: Some(Mlx {
            splits_shared_mlp: true,
            layer_types: &[("linear_attention", "mamba"), ("full_attention", "attention")],
            needs: r#"{"position_embedding_type": "nope"}"#,
            ..MLX
        }),
        ..GRANITE_MOE
    },
    Family {
        model_types: &["llama4", "llama4_text"],
        experts: Form::FUSED.transposed(),
        transformers: Some(Transformers { split_experts: SplitExperts::Linear, ..PACKED }),
        mlx: Some(Mlx { experts: Form::STACKED, needs: r#"{"rope_scaling": null}"#, ..SCALED_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_vl_moe", "qwen3_vl_moe_text"],
        experts: Form::FUSED.transposed(),
        transformers: Some(NO_SPLIT_EXPERTS),
        mlx: Some(Mlx { prefixes: LANGUAGE_MODEL, needs: r#"{"norm_topk_prob": true}"#, ..MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["gemma4", "gemma4_text"],
        experts: Form::FUSED,
        transformers: Some(NO_SPLIT_EXPERTS),
        mlx: Some(Mlx { experts: Form::SWITCH_GLU, prefixes: LANGUAGE_MODEL, ..WINDOWED_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["mistral4"],
        experts: Form::FUSED,
        transformers: Some(NO_SPLIT_EXPERTS),
        mlx: Some(SCALED_MLX),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["granitemoe_swa", "hy_v4", "inkling_text"],
        experts: Form::FUSED,
        transformers: Some(NO_SPLIT_EXPERTS),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["aria", "aria_text"],
        experts: Form::ARIA,
        transformers: Some(NO_SPLIT_EXPERTS),
        ..UNKNOWN
    },
    Family {
        model_types: &["dbrx"],
        experts: Form::DBRX,
        transformers: Some(NO_SPLIT_EXPERTS),
        ..UNKNOWN
    },
    Family {
        model_types: &["jetmoe"],
        experts: Form::GRANITE,
        transformers: Some(NO_SPLIT_EXPERTS),
        ..UNKNOWN
    },
    Family {
        model_types: &["phimoe"],
        renames: &[
            (".block_sparse_moe.gate.weight", ".mlp.router.weight"),
            (".block_sparse_moe.", ".mlp."),
        ],
        transformers: Some(DEQUANTIZED),
        ..MIXTRAL
    },
    Family { model_types: &["minimax"], vllm: None, ..MIXTRAL },
    Family {
        model_types: &["minimax_m2"],
        mlx: Some(Mlx { needs: r#"{"shared_intermediate_size": 0}"#, ..MLX }),
        ..MIXTRAL
    },
    Family {
        model_types: &["lfm2_moe"],
        experts: Form::NUMBERED,
        mlx: Some(Mlx { renames: LFM_NAMES, ..MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_next"],
        mlx: Some(Mlx { offsets_norms: true, ..SCALED_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
        mlx: Some(Mlx { prefixes: LANGUAGE_MODEL, offsets_norms: true, ..SCALED_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["nemotron_h"],
        mlx: Some(Mlx { experts: Form::SWITCH_FC, ..MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["afmoe"],
        mlx: Some(Mlx { experts: Form::STACKED, ..WINDOWED_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["dots1"],
        mlx: Some(Mlx { experts: Form::STACKED, ..SCALED_MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen3_vl", "qwen3_vl_text"],
        mlx: Some(Mlx { prefixes: LANGUAGE_MODEL, ..MLX }),
        ..IN_VLLM_TOO
    },
    Family {
        model_types: &["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"],
        ..EVERYWHERE
    },
    Family {
        model_types: &["mamba2", "falcon_mamba"],
        transformers: Some(DEQUANTIZED),
        mlx: Some(MLX),
        ..UNKNOWN
    },
    Family { model_types: &["t5", "mt5", "umt5"], transformers: Some(DEQUANTIZED), ..UNKNOWN },
    Family { model_types: &["bert"], head: "cls.predictions.decoder", ..IN_TRANSFORMERS },
    Family {
        model_types: &["roberta", "xlm-roberta", "camembert", "mpnet"],
        head: "lm_head.decoder",
        ..IN_TRANSFORMERS
    },
    Family { model_types: &["distilbert"], head: "vocab_projector", ..IN_TRANSFORMERS },
    Family { model_types: &["albert"], head: "predictions.decoder", ..IN_TRANSFORMERS },
    Family { model_types: &["modernbert"], head: "decoder", ..IN_TRANSFORMERS },
    Family { model_types: &["whisper"], head: "proj_out", ..IN_TRANSFORMERS },
    Family { model_types: &["gpt_neox"], head: "embed_out", ..IN_VLLM_TOO },
    Family { model_types: &["vit", "dinov2", "bart"], ..IN_TRANSFORMERS },
    Family { model_types: &["apertus"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["arcee"], ..IN_VLLM_TOO },
    Family { model_types: &["axk1"], ..IN_VLLM_TOO },
    Family { model_types: &["aya_vision"], ..IN_TRANSFORMERS },
    Family { model_types: &["bailing_hybrid"], ..IN_TRANSFORMERS },
    Family { model_types: &["bamba"], ..IN_TRANSFORMERS },
    Family { model_types: &["beam"], ..IN_VLLM_TOO },
    Family { model_types: &["bitnet"], ..IN_VLLM_TOO },
    Family { model_types: &["bloom"], ..IN_VLLM_TOO },
    Family { model_types: &["cohere"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["cohere2"], mlx: Some(WINDOWED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["cohere2_moe"], ..IN_VLLM_TOO },
    Family { model_types: &["cohere2_vision"], ..IN_VLLM_TOO },
    Family { model_types: &["cwm"], ..IN_VLLM_TOO },
    Family { model_types: &["deepseek_v2"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["deepseek_v3"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["deepseek_v32"], mlx: Some(SCALED_MLX), ..IN_TRANSFORMERS },
    Family { model_types: &["deepseek_v4"], ..IN_TRANSFORMERS },
    Family { model_types: &["dory"], ..IN_TRANSFORMERS },
    Family { model_types: &["dots3_note_text"], ..IN_TRANSFORMERS },
    Family { model_types: &["ernie4_5"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["ernie4_5_moe"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["exaone4"], mlx: Some(WINDOWED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["exaone4_5"], ..IN_VLLM_TOO },
    Family { model_types: &["exaone_moe"], mlx: Some(WINDOWED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["falcon"], ..IN_TRANSFORMERS },
    Family { model_types: &["falcon_h1"], ..IN_VLLM_TOO },
    Family { model_types: &["flex_olmo"], ..IN_VLLM_TOO },
    Family { model_types: &["flint"], ..IN_TRANSFORMERS },
    Family { model_types: &["fuyu"], ..IN_TRANSFORMERS },
    Family { model_types: &["gemma"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["gemma4_unified", "gemma4_unified_text"], ..IN_TRANSFORMERS },
    Family { model_types: &["glm"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["glm4"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["glm4_moe"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["glm4_moe_lite"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["glm4v", "glm4v_text"], ..IN_VLLM_TOO },
    Family { model_types: &["glm4v_moe", "glm4v_moe_text"], ..IN_VLLM_TOO },
    Family { model_types: &["glm_moe_dsa"], mlx: Some(SCALED_MLX), ..IN_TRANSFORMERS },
    Family { model_types: &["gpt_bigcode"], ..IN_VLLM_TOO },
    Family { model_types: &["gptj"], ..IN_TRANSFORMERS },
    Family { model_types: &["granite_docling", "granite_docling_text"], ..IN_TRANSFORMERS },
    Family { model_types: &["granite_swa"], ..IN_VLLM_TOO },
    Family { model_types: &["helium"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["hrm_text"], ..IN_VLLM_TOO },
    Family { model_types: &["hunyuan_v1_dense"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["hunyuan_v1_moe"], ..IN_VLLM_TOO },
    Family { model_types: &["hy_v3"], ..IN_VLLM_TOO },
    Family { model_types: &["hyperclovax"], ..IN_VLLM_TOO },
    Family { model_types: &["idefics3"], ..IN_VLLM_TOO },
    Family { model_types: &["internlm3"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["internvl"], ..IN_VLLM_TOO },
    Family { model_types: &["iquestcoder"], mlx: Some(WINDOWED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["jais2"], ..IN_VLLM_TOO },
    Family { model_types: &["jamba"], mlx: Some(MLX), ..IN_TRANSFORMERS },
    Family { model_types: &["kimi_k25"], ..IN_TRANSFORMERS },
    Family { model_types: &["kimi_linear"], ..IN_TRANSFORMERS },
    Family { model_types: &["kolibri1"], ..IN_VLLM_TOO },
    Family { model_types: &["laguna"], mlx: Some(WINDOWED_MLX), ..IN_TRANSFORMERS },
    Family { model_types: &["lfm2"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["lfm2_vl"], ..IN_VLLM_TOO },
    Family { model_types: &["lfm3"], ..IN_VLLM_TOO },
    Family { model_types: &["lfm3_vl"], ..IN_VLLM_TOO },
    Family { model_types: &["llava"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["llava_next"], ..IN_TRANSFORMERS },
    Family { model_types: &["llava_next_video"], ..IN_TRANSFORMERS },
    Family { model_types: &["llava_onevision"], ..IN_TRANSFORMERS },
    Family { model_types: &["mamba"], mlx: Some(MLX), ..IN_TRANSFORMERS },
    Family { model_types: &["mellum"], mlx: Some(WINDOWED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["mimo_v2_flash"], ..IN_TRANSFORMERS },
    Family { model_types: &["minicpm3"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["minicpm5_moe"], ..IN_TRANSFORMERS },
    Family { model_types: &["minicpm_ocr"], ..IN_VLLM_TOO },
    Family { model_types: &["minicpmv4_6"], ..IN_VLLM_TOO },
    Family { model_types: &["minicpmv4_7"], ..IN_VLLM_TOO },
    Family { model_types: &["minimax_m3_vl", "minimax_m3_vl_text"], ..IN_TRANSFORMERS },
    Family { model_types: &["ministral3"], mlx: Some(WINDOWED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["mistral3"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["mllama", "mllama_text_model"], ..IN_TRANSFORMERS },
    Family { model_types: &["modernbert-decoder"], ..IN_VLLM_TOO },
    Family { model_types: &["moss_transcribe_diarize"], ..IN_TRANSFORMERS },
    Family { model_types: &["mpt"], ..IN_TRANSFORMERS },
    Family { model_types: &["nanochat"], ..IN_VLLM_TOO },
    Family { model_types: &["nemotron"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["olmo"], ..IN_VLLM_TOO },
    Family { model_types: &["olmo2"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["olmo3"], mlx: Some(WINDOWED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["olmo_hybrid"], ..IN_TRANSFORMERS },
    Family { model_types: &["olmoe"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["opt"], ..IN_VLLM_TOO },
    Family { model_types: &["paligemma"], ..IN_VLLM_TOO },
    Family { model_types: &["param2moe"], ..IN_TRANSFORMERS },
    Family { model_types: &["persimmon"], ..IN_VLLM_TOO },
    Family { model_types: &["phi"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["qianfan_ocr"], ..IN_TRANSFORMERS },
    Family { model_types: &["qwen4_exp"], ..IN_TRANSFORMERS },
    Family { model_types: &["qwen4_exp_text"], ..IN_TRANSFORMERS },
    Family { model_types: &["qwen4_moe"], ..IN_TRANSFORMERS },
    Family { model_types: &["qwen4_moe_text"], ..IN_TRANSFORMERS },
    Family { model_types: &["recurrent_gemma"], ..IN_TRANSFORMERS },
    Family { model_types: &["sarvam_mla"], ..IN_TRANSFORMERS },
    Family { model_types: &["sarvam_moe"], ..IN_TRANSFORMERS },
    Family { model_types: &["seed_oss"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["smollm3"], mlx: Some(SCALED_MLX), ..IN_VLLM_TOO },
    Family { model_types: &["smolvlm"], ..IN_VLLM_TOO },
    Family { model_types: &["solar_open"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["stablelm"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["starcoder2"], mlx: Some(MLX), ..IN_VLLM_TOO },
    Family { model_types: &["vaultgemma"], ..IN_VLLM_TOO },
    Family { model_types: &["youtu"], ..IN_VLLM_TOO },
];
