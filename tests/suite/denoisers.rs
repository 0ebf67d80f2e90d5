//! Which weights of a diffusion model are quantized.

use microscale::{Format, KeepCode, Layout, Recipe, Report, Target};

use crate::support::*;

fn quantize(modules: &[&str], recipe: impl Into<Recipe>) -> Report {
    let weight = |module| dense(&format!("{module}.weight"), &[32, 32]);
    let scene = Scene::file(file_of(&modules.iter().map(weight).collect::<Vec<_>>()));
    scene.quantize_to(Target::new(&scene.out).layout(Layout::COMFYUI), recipe).unwrap()
}

fn kept_as(report: &Report, module: &str) -> Option<KeepCode> {
    let name = format!("{module}.weight");
    report.tensors.iter().find(|tensor| tensor.name == name).unwrap().kept_code
}

#[track_caller]
fn assert_roles(roles: &[(&str, Option<KeepCode>)]) {
    let modules: Vec<_> = roles.iter().map(|(module, _)| *module).collect();
    let report = quantize(&modules, Format::NVFP4);
    for (module, expected) in roles {
        assert_eq!(kept_as(&report, module), *expected, "{module}");
    }
}

#[test]
fn flux_has_the_same_roles_under_either_names() {
    assert_roles(&[
        ("double_blocks.0.img_attn.qkv", None),
        ("single_blocks.0.linear2", None),
        ("double_blocks.0.img_mod.lin", Some(KeepCode::Sensitive)),
        ("single_blocks.0.modulation.lin", Some(KeepCode::Sensitive)),
        ("guidance_in.in_layer", Some(KeepCode::Embedding)),
        ("final_layer.adaLN_modulation.1", Some(KeepCode::Head)),
    ]);
    assert_roles(&[
        ("transformer_blocks.0.attn.to_out.0", None),
        ("single_transformer_blocks.0.proj_out", None),
        ("transformer_blocks.0.norm1_context.linear", Some(KeepCode::Sensitive)),
        ("single_transformer_blocks.0.norm.linear", Some(KeepCode::Sensitive)),
        ("time_text_embed.guidance_embedder.linear_1", Some(KeepCode::Embedding)),
        ("proj_out", Some(KeepCode::Head)),
    ]);
}

#[test]
fn what_is_bundled_with_a_denoiser_stays_dense() {
    assert_roles(&[
        ("model.diffusion_model.joint_blocks.0.x_block.mlp.fc1", None),
        ("model.diffusion_model.y_embedder.mlp.0", Some(KeepCode::Embedding)),
        ("first_stage_model.decoder.mid.attn_1.q", Some(KeepCode::OutsideModel)),
        (
            "text_encoders.t5xxl.encoder.block.0.layer.0.SelfAttention.q",
            Some(KeepCode::OutsideModel),
        ),
    ]);
}

#[test]
fn wans_first_and_last_three_blocks_stay_dense_unless_they_are_asked_for() {
    let blocks: Vec<_> = (0..30).map(|block| format!("blocks.{block}.ffn.0")).collect();
    let mut modules = vec!["patch_embedding", "time_embedding.0"];
    modules.extend(blocks.iter().map(String::as_str));
    let report = quantize(&modules, Format::NVFP4);
    let kept: Vec<_> =
        (0..30).filter(|&entry| kept_as(&report, &blocks[entry]).is_some()).collect();
    assert_eq!(kept, [0, 1, 2, 27, 28, 29]);

    let all = Recipe::new(Format::NVFP4).set("blocks.*", Format::NVFP4);
    assert_eq!(quantized_names(&quantize(&modules, all)).len(), 30);
}

#[test]
fn only_the_blocks_of_an_unknown_model_are_packed_for_comfyui() {
    let outside = ["first", "txtfusion.projector", "y_embedder.mlp.0", "label_emb.0.0"];
    let within = ["blocks.0.attn.wq", "noise_refiner.1.feed_forward.w1", "blocks.3.ffn.0"];
    let report = quantize(&[&outside[..], &within].concat(), Format::NVFP4);
    assert!(outside.iter().all(|module| kept_as(&report, module).is_some()));
    assert!(within.iter().all(|module| kept_as(&report, module).is_none()));
}

#[test]
fn comfyui_is_left_out_only_for_names_that_it_does_not_take_quantized() {
    for (modules, is_loaded) in [
        (["t_embedder.mlp.0", "layers.0.attention.qkv"], true),
        (["net.t_embedder.1.linear_1", "net.blocks.0.mlp.layer1"], true),
        (["model.embed_tokens", "model.layers.0.mlp.up_proj"], true),
        (["time_text_embed.linear_1", "transformer_blocks.0.attn.to_q"], false),
    ] {
        let report = quantize(&modules, Format::NVFP4);
        assert_eq!(
            (report.loaded_by == ["ComfyUI"], report.warnings.is_empty()),
            (is_loaded, is_loaded),
            "{modules:?}"
        );
    }
}
