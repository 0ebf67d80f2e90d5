//! Every family that is written as GGUF. `scripts/run sweep` holds each against llama.cpp and its
//! converter.

mod deepseek;
mod gemma;
mod gemma4;
mod granite;
mod lfm2;
mod llama;
mod nemotron;
mod qwen;
mod qwen3_5;

use super::Ggml;

/// Of two entries with one architecture and as many marks, a GGUF is restored by the first.
#[rustfmt::skip]
pub(super) const ALL: &[Ggml] = &[
    llama::LLAMA, llama::MIXTRAL, llama::MISTRAL, llama::MINISTRAL_3, llama::SMOLLM_3, llama::PHI_3,
    llama::GPT_OSS, llama::OLMO_2, llama::OLMOE,
    qwen::QWEN_2, qwen::QWEN_2_MOE, qwen::QWEN_2_VL,
    qwen::QWEN_3, qwen::QWEN_3_MOE, qwen::QWEN_3_VL, qwen::QWEN_3_VL_MOE,
    qwen3_5::NEXT, qwen3_5::DENSE, qwen3_5::MOE,
    gemma::GEMMA_2, gemma::GEMMA_3, gemma4::GEMMA_4,
    granite::GRANITE, granite::MOE, granite::HYBRID_MOE, granite::HYBRID, granite::GRANITE_4_MOE,
    granite::GRANITE_4,
    deepseek::DEEPSEEK_V3, deepseek::GLM_4_LITE, deepseek::MISTRAL_4, deepseek::GLM_4,
    deepseek::MINIMAX_M2,
    nemotron::MOE, nemotron::DENSE,
    lfm2::DENSE, lfm2::MOE,
];

#[cfg(test)]
mod tests {
    #[test]
    fn their_json_is_well_formed() {
        for text in super::ALL.iter().flat_map(|ggml| [ggml.defaults, ggml.assumes]) {
            assert!(serde_json::from_str::<serde_json::Map<_, _>>(text).is_ok(), "{text}");
        }
    }
}
