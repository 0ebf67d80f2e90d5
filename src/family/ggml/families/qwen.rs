//! Qwen 2 and 3, and the language models of Qwen-VL, which are restored as those.

use crate::error::{Result, ensure, error};
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::Size;
use crate::family::ggml::parts::*;
use crate::family::ggml::rules::{Names, Part};
use crate::family::ggml::{Ggml, GgmlModel, Head, Settings};
use crate::family::{CONFIG_FILE, rope};

pub(super) const QKV_BIASES: &[&str] = &["attn_q", "attn_k", "attn_v"];
pub(super) const SHARED_EXPERT: Part = ("mlp.shared_expert.", SHARED);
pub(super) const SHARED_LEN: &[Key] =
    &[Key(Size, "expert_shared_feed_forward_length", "shared_expert_intermediate_size")];
const SECTIONS: &str = "rope.dimension_sections";

pub(super) const QWEN_2: Ggml = Ggml {
    architecture: "qwen2",
    model_types: &["qwen2"],
    class: "Qwen2ForCausalLM",
    names: Names { biases: QKV_BIASES, ..PLAIN.names },
    has_square_queries: true,
    ..PLAIN
};

pub(super) const QWEN_2_MOE: Ggml = Ggml {
    architecture: "qwen2moe",
    model_types: &["qwen2_moe"],
    class: "Qwen2MoeForCausalLM",
    names: Names {
        layer: &[NORMS, ATTENTION, EXPERTS, SHARED_EXPERT, SHARED_GATE],
        ..QWEN_2.names
    },
    head: Head::Always,
    assumes: r#"{"norm_topk_prob": false}"#,
    keys: &[MLP_LEN, FINE_MIXTURE, SHARED_LEN],
    ..QWEN_2
};

pub(super) const QWEN_2_VL: Ggml = Ggml {
    architecture: "qwen2vl",
    model_types: &["qwen2", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"],
    write: |model, settings| {
        let [time, height, width] = stated_sections(model, [16, 24, 24])?;
        let pairs = model.rope()?.len / 2;
        ensure!(
            time + height + width == pairs,
            InvalidFile,
            "`mrope_section` must add up to {pairs}"
        );
        settings.set(SECTIONS, [time, height, width, 0]);
        Ok(())
    },
    ..QWEN_2
};

pub(super) const QWEN_3: Ggml = Ggml {
    architecture: "qwen3",
    model_types: &["qwen3"],
    class: "Qwen3ForCausalLM",
    names: layers(&[NORMS, QK_NORMS, ATTENTION, MLP]),
    applies_scales: true,
    ..PLAIN
};

pub(super) const QWEN_3_MOE: Ggml = Ggml {
    architecture: "qwen3moe",
    model_types: &["qwen3_moe"],
    class: "Qwen3MoeForCausalLM",
    names: layers(&[NORMS, QK_NORMS, ATTENTION, EXPERTS]),
    assumes: r#"{"norm_topk_prob": true}"#,
    keys: &[MLP_LEN, FINE_MIXTURE],
    ..QWEN_3
};

pub(super) const QWEN_3_VL: Ggml = Ggml {
    architecture: "qwen3vl",
    model_types: &["qwen3", "qwen3_vl", "qwen3_vl_text"],
    applies_scales: false,
    write: |model, settings| {
        let taps = model.settings.get("vision_config")["deepstack_visual_indexes"].as_array();
        settings.set("n_deepstack_layers", taps.map_or(3, Vec::len));
        add_interleaved_sections(model, settings, [24, 20, 20])
    },
    ..QWEN_3
};

pub(super) const QWEN_3_VL_MOE: Ggml = Ggml {
    architecture: "qwen3vlmoe",
    model_types: &["qwen3_moe", "qwen3_vl_moe", "qwen3_vl_moe_text"],
    applies_scales: false,
    write: QWEN_3_VL.write,
    ..QWEN_3_MOE
};

/// The channel pairs that turn with time, and with an image's height and width.
fn stated_sections(model: &GgmlModel, usual: [u16; 3]) -> Result<[usize; 3]> {
    let stated = rope::parameters(&model.settings).remove("mrope_section");
    let sections = stated.map_or(Ok(usual), serde_json::from_value);
    let misread = |_| error!(InvalidFile, "{CONFIG_FILE} needs three sizes in `mrope_section`");
    Ok(sections.map_err(misread)?.map(usize::from))
}

/// The three take turns. transformers gives time the pairs that are left over, and llama.cpp leaves
/// two in three of those unturned, which only the slowest can bear.
pub(super) fn add_interleaved_sections(
    model: &GgmlModel,
    settings: &mut Settings,
    usual: [u16; 3],
) -> Result<()> {
    let (rope, stated @ [time, height, width]) = (model.rope()?, stated_sections(model, usual)?);
    let pairs = rope.len / 2;
    let [height, width] = [height.min((pairs + 1) / 3), width.min(pairs / 3)];
    let first_unturned = (3 * height + 1).min(3 * width + 2);
    let frequency = rope.base.powf(-(first_unturned as f64) / pairs as f64);
    ensure!(
        first_unturned >= pairs
            || frequency * (model.size("max_position_embeddings")? as f64) < 0.5,
        Unsupported,
        "llama.cpp would not rotate some channels under this `mrope_section`"
    );
    let covers_all =
        3 * time >= pairs && (pairs..=model.size("head_dim")?).contains(&stated.iter().sum());
    let [time, height, width] =
        if covers_all { stated } else { [pairs - height - width, height, width] };
    settings.set(SECTIONS, [time, height, width, 0]);
    Ok(())
}
