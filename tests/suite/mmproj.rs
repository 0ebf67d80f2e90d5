//! The file beside a GGUF that holds the vision tower. The sweep checks what llama.cpp makes of it.

use std::fs;

use microscale::{Checkpoint, Format, IfExists, Recipe, Report, Result, Target};
use serde_json::json;

use crate::gguf::{count, holds};
use crate::support::*;

const UP: &str = "model.vision_model.encoder.layers.0.mlp.fc1.weight";

/// The fixture's Llama with SmolVLM's tower, less the tensors that have `missing` in their names.
fn seeing(missing: &str) -> Scene {
    let scene = Scene::copy_of(LLAMA);
    let mut tensors = raws_of(&scene.source);
    tensors.iter_mut().for_each(|raw| raw.name = raw.name.replace("model.", "model.text_model."));
    let modules: [(&str, &[usize]); 11] = [
        ("embeddings.patch_embedding", &[32, 3, 4, 4]),
        ("embeddings.position_embedding", &[400, 32]),
        ("post_layernorm", &[32]),
        ("encoder.layers.0.layer_norm1", &[32]),
        ("encoder.layers.0.layer_norm2", &[32]),
        ("encoder.layers.0.self_attn.q_proj", &[32, 32]),
        ("encoder.layers.0.self_attn.k_proj", &[32, 32]),
        ("encoder.layers.0.self_attn.v_proj", &[32, 32]),
        ("encoder.layers.0.self_attn.out_proj", &[32, 32]),
        ("encoder.layers.0.mlp.fc1", &[64, 32]),
        ("encoder.layers.0.mlp.fc2", &[32, 64]),
    ];
    tensors.extend(
        modules.map(|(name, shape)| dense(&format!("model.vision_model.{name}.weight"), shape)),
    );
    tensors.push(dense("model.connector.modality_projection.proj.weight", &[64, 128]));
    tensors.retain(|raw| !raw.name.contains(missing));
    scene.write("model.safetensors", file_of(&tensors));
    let tower = json!({"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 80, "patch_size": 4});
    let config = json!({"model_type": "smolvlm", "tie_word_embeddings": true, "text_config": config_of(&scene.source), "vision_config": tower});
    scene.write("config.json", config.to_string());
    scene
}

fn write(scene: &Scene, recipe: impl Into<Recipe>) -> Result<Report> {
    scene.quantize_to(scene.path("a.gguf"), recipe)
}

#[test]
fn the_tower_is_written_whole_beside_the_parts_of_a_split_gguf() {
    let scene = seeing("nothing");
    scene.write(
        "preprocessor_config.json",
        json!({"size": {"longest_edge": 48}, "rescale_factor": 2.0 / 255.0}).to_string(),
    );
    let target = Target::new(scene.path("a.gguf")).max_shard_size(20_000);
    let report = scene.quantize_to(target, Format::MXFP4).unwrap();
    let path = scene.path("mmproj-a.gguf");
    assert_eq!(report.mmproj.as_deref(), path.to_str());
    assert!(report.output.contains("a-00001-of") && report.warnings.is_empty());
    assert!(report.tensors.iter().all(|tensor| !tensor.name.contains("vision")));

    // The tower's table of positions is the longer one.
    assert!(
        report.tensors[0].name.contains("embed_tokens") && report.tensors[0].encoding.is_some()
    );

    let (mmproj, source) = (Checkpoint::open(&path).unwrap(), scene.open().unwrap());
    assert_eq!(mmproj.tensors().len(), 12);
    assert_eq!(mmproj.array("v.blk.0.ffn_up.weight").unwrap(), source.array(UP).unwrap());
    let file = fs::read(path).unwrap();
    assert!(holds(&file, &count("clip.vision.preproc_image_size", 48)));
    assert!(holds(&file, &0.25_f32.to_le_bytes().repeat(3)));
}

#[test]
fn an_mmproj_that_is_there_is_replaced_only_on_request() {
    let scene = seeing("nothing");
    fs::write(scene.path("mmproj-a.gguf"), "another's").unwrap();
    assert_fails(write(&scene, Format::MXFP4), &["mmproj-a.gguf", "already exists"]);
    assert!(!scene.path("a.gguf").exists());

    let target = Target::new(scene.path("a.gguf")).if_exists(IfExists::Replace);
    scene.quantize_to(target, Format::MXFP4).unwrap();
    assert!(Checkpoint::open(scene.path("mmproj-a.gguf")).is_ok());
}

#[test]
fn a_target_size_counts_both_files() {
    let scene = seeing("nothing");
    let len = |name| fs::metadata(scene.path(name)).unwrap().len();
    let most = write(&seeing("nothing"), Format::MXFP4).unwrap().total_bytes + 5_000;
    let report = write(&scene, Recipe::new(Format::MXFP4).target_size(most)).unwrap();
    assert_eq!(len("a.gguf") + len("mmproj-a.gguf"), report.total_bytes);
    assert!(report.total_bytes <= most);
}

#[test]
fn the_summary_says_why_an_output_cannot_see() {
    let other = seeing("nothing");
    other.edit_config("model_type", json!("llava"));
    for (scene, cause) in [(other, "`llava`"), (seeing("fc2"), "mlp.fc2.weight")] {
        let report = write(&scene, Format::MXFP4).unwrap();
        assert!(report.warnings[0].contains("cannot see") && report.warnings[0].contains(cause));
        assert!(report.mmproj.is_none() && !scene.path("mmproj-a.gguf").exists());
    }
}
