//! Parses tensor names in any model family: layer number, module, bias, LoRA matrix.

/// The names of an MLP's down projection.
#[rustfmt::skip]
pub(super) const DOWN: [&str; 8] = [
    "down_proj", "w2", "fc2", "output_linear", "dense_4h_to_h", "ffn_down", "ffn_down_exps", "ffn_down_shexp",
];

/// A tensor's name with `*` for every number, and without `.weight`: what all layers and experts
/// have in common, such as `model.layers.*.mlp.experts.*.up_proj`.
pub(crate) fn kind_of(name: &str) -> String {
    let parts = short_name(name).split('.');
    let parts = parts.map(|part| if number(part).is_some() { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}

/// The layer index: the first number in a tensor name.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(number)
}

fn number(part: &str) -> Option<usize> {
    part.parse().ok()
}

/// The name of a tensor's module, if it is that module's weight.
pub(crate) fn module_of(name: &str) -> Option<&str> {
    name.strip_suffix(".weight")
}

/// The name that configs and patterns know a tensor by: its module's, or else its own.
pub(crate) fn short_name(name: &str) -> &str {
    module_of(name).unwrap_or(name)
}

/// The attention module whose cached keys a weight projects, if it is such a weight.
pub(crate) fn attention_of(name: &str) -> Option<&str> {
    let (attention, leaf) = module_of(name)?.rsplit_once('.')?;
    (["k_proj", "qkv_proj"].contains(&leaf) || is_latent(name)).then_some(attention)
}

/// Whether a weight projects the latent of multi-head latent attention (MLA).
pub(crate) fn is_latent(name: &str) -> bool {
    name.ends_with("kv_a_proj_with_mqa.weight")
}

/// Whether a weight writes to the residual stream, so that tensor parallelism splits its inputs.
pub(crate) fn is_row_parallel(name: &str) -> bool {
    let leaf = short_name(name).rsplit('.').next().unwrap_or_default();
    DOWN.contains(&leaf) || ["o_proj", "out_proj", "c_proj", "dense"].contains(&leaf)
}

/// Whether a linear layer is part of an MLP, and not of attention or another mixer of tokens.
pub(crate) fn is_in_mlp(name: &str) -> bool {
    let marks =
        ["mlp", "feed_forward", "ffn", "moe", "expert", "up_proj", "down_proj", "fc1", "fc2"];
    marks.iter().any(|mark| name.contains(mark))
}

pub(crate) fn is_bias(name: &str) -> bool {
    name.ends_with("bias")
}

/// Widens a glob for one expert's weight to the same weight of every expert in its layer.
pub(crate) fn for_all_experts(glob: &str) -> Option<String> {
    let (block, expert) = glob.split_once(".experts.")?;
    layer_of(expert).map(|_| format!("{block}.experts.{}.weight", kind_of(expert)))
}

/// Whether a tensor is a LoRA's A or B matrix, under PEFT's, diffusers' or ComfyUI's names.
pub(crate) fn is_low_rank(name: &str) -> bool {
    let marks = [".lora_A.", ".lora_B.", ".lora_down.", ".lora_up.", ".lora.down.", ".lora.up."];
    marks.iter().any(|mark| name.contains(mark))
}
