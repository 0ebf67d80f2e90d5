//! Folders of diffusers. The Python tests run them.

use std::fs;

use microscale::{Format, IfExists, Layout, Plan, Recipe, Target};
use serde_json::json;

use crate::support::*;

const TO_Q: &str = "transformer.transformer_blocks.0.attn.to_q.weight";
const ENCODER: &str = "text_encoder.encoder.block.0.layer.0.SelfAttention.q.weight";
const WEIGHTS: &str = "transformer/diffusion_pytorch_model.safetensors";

/// A tensor under the name that it has in its component.
fn within(name: &str) -> Raw {
    dense(name.split_once('.').unwrap().1, &[32, 64])
}

pub fn pipeline() -> Scene {
    let scene = Scene::empty();
    let index = json!({"_class_name": "FluxPipeline", "_name_or_path": "/home/someone/flux"});
    scene.write("model_index.json", index.to_string());
    scene.write("scheduler/scheduler_config.json", "{}");
    scene.write("transformer/config.json", r#"{"_class_name": "FluxTransformer2DModel"}"#);
    scene.write(WEIGHTS, file_of(&[within(TO_Q), dense("x_embedder.weight", &[32, 64])]));
    scene.write("text_encoder/config.json", r#"{"model_type": "t5"}"#);
    scene.write("text_encoder/model.safetensors", file_of(&[within(ENCODER)]));
    scene.write("vae/config.json", r#"{"_class_name": "AutoencoderKL"}"#);
    let vae = file_of(&[dense("decoder.mid_block.attentions.0.to_q.weight", &[32, 32])]);
    scene.write("vae/diffusion_pytorch_model.safetensors", vae);
    scene
}

#[test]
fn the_denoiser_is_quantized_and_the_rest_is_copied() {
    let scene = pipeline();
    let report = scene.quantize(Format::NVFP4).unwrap();
    assert_eq!((report.layout, quantized_names(&report)), (Layout::TORCHAO, vec![TO_Q]));
    assert_eq!(report.copied_components, ["text_encoder", "vae"]);
    assert_eq!(scene.output().tensor(TO_Q).unwrap().format(), Format::NVFP4);

    let source = contents(&scene.source);
    let out = contents(&scene.out);
    let changed: Vec<_> = out.keys().filter(|&name| source.get(name) != out.get(name)).collect();
    assert_eq!(changed, ["README.md", "model_index.json", "transformer/config.json", WEIGHTS]);
    assert_eq!(out.len(), source.len() + 1);
    assert_eq!(report.total_bytes, out.values().map(|bytes| bytes.len() as u64).sum::<u64>());
    assert!(!String::from_utf8_lossy(&out["model_index.json"]).contains("someone"));
}

#[test]
fn a_pattern_brings_in_a_text_encoder_and_dequantizing_undoes_both() {
    let scene = pipeline();
    let report = scene.quantize(Recipe::new(Format::NVFP4).set("text_encoder*", Format::NVFP4));
    assert_eq!(quantized_names(&report.unwrap()), [ENCODER, TO_Q]);

    let plain = scene.path("plain");
    let report = Plan::dequantize(&scene.output(), &plain, None).unwrap().run().unwrap();
    assert_eq!(report.copied_components, ["vae"]);
    for component in ["text_encoder", "transformer"] {
        assert!(config_of(&plain.join(component)).get("quantization_config").is_none());
    }
}

#[test]
fn variants_and_single_files_are_not_read_twice() {
    let scene = pipeline();
    scene.quantize(Format::NVFP4).unwrap();
    let copies = [
        "flux1-dev.safetensors",
        "transformer/diffusion_pytorch_model.fp16.safetensors",
        "vae/diffusion_pytorch_model.bin",
    ];
    copies.iter().for_each(|name| scene.write(name, "never read"));
    let report = scene.quantize_to(scene.path("again"), Format::NVFP4).unwrap();
    assert_eq!(report.skipped_files, copies);
    assert!(contents(&scene.path("again")) == contents(&scene.out));
}

#[test]
fn a_lone_variant_is_written_under_the_name_that_needs_no_option() {
    let scene = pipeline();
    scene.quantize(Format::NVFP4).unwrap();
    for name in [WEIGHTS, "text_encoder/model.safetensors"].map(|name| scene.source.join(name)) {
        fs::rename(&name, name.with_extension("fp16.safetensors")).unwrap();
    }
    scene.quantize_to(scene.path("again"), Format::NVFP4).unwrap();
    assert!(contents(&scene.path("again")) == contents(&scene.out));
}

#[test]
fn replacing_a_pipeline_leaves_no_old_shard_and_loses_no_other_file() {
    let scene = pipeline();
    scene.quantize_to(Target::new(&scene.out).max_shard_size(1), Format::NVFP4).unwrap();
    for name in ["sample.png", "transformer/notes.txt"] {
        fs::write(scene.out.join(name), "mine").unwrap();
    }
    let target = Target::new(&scene.out).if_exists(IfExists::Replace);
    scene.quantize_to(target, Format::MXFP4).unwrap();
    scene.quantize_to(scene.path("fresh"), Format::MXFP4).unwrap();
    let mut expected = contents(&scene.path("fresh"));
    expected
        .extend(["sample.png", "transformer/notes.txt"].map(|name| (name.into(), "mine".into())));
    assert!(contents(&scene.out) == expected);
}

#[test]
fn what_diffusers_would_not_load_is_refused() {
    let scene = pipeline();
    for layout in [Layout::COMPRESSED_TENSORS, Layout::MLX, Layout::GGUF] {
        let target = Target::new(&scene.out).layout(layout);
        assert_fails(scene.quantize_to(target, Format::NVFP4), &["pipeline", "torchao"]);
    }
    scene.write("vae/diffusion_pytorch_model.safetensors", "cut");
    assert_fails(scene.open(), &["vae", "diffusion_pytorch_model.safetensors"]);
}
