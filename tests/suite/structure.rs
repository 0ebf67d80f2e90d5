//! Tensors that are wrapped, tied otherwise than the config says, or missing.

use std::fs;

use microscale::{Checkpoint, FindingCode, Format, Layout, Target, check};
use serde_json::json;

use crate::pipelines::pipeline;
use crate::support::*;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn llama_with(change: impl FnOnce(&mut Vec<Raw>)) -> Scene {
    let scene = Scene::copy_of(LLAMA);
    let mut tensors = raws_of(&scene.source);
    change(&mut tensors);
    scene.write("model.safetensors", file_of(&tensors));
    scene
}

fn renamed(rename: impl Fn(&str) -> String) -> Scene {
    llama_with(|all| all.iter_mut().for_each(|entry| entry.name = rename(&entry.name)))
}

/// The values of a model's GGUF, by name.
fn as_gguf(scene: &Scene) -> Vec<(String, microscale::ndarray::ArrayD<f32>)> {
    scene.quantize_to(scene.path("a.gguf"), Format::MXFP4).unwrap();
    let gguf = Checkpoint::open(scene.path("a.gguf")).unwrap();
    names_of(&gguf).into_iter().map(|name| (name.clone(), gguf.array(&name).unwrap())).collect()
}

fn damage(scene: &Scene) -> Vec<FindingCode> {
    check(&scene.open().unwrap()).unwrap().damage.iter().map(|finding| finding.code).collect()
}

#[test]
fn a_wrappers_names_are_dropped() {
    let plain = Scene::copy_of(LLAMA);
    let expected = as_gguf(&plain);
    let prefixed = ["_orig_mod.", "module.", "module._orig_mod.", "base_model.model.", "model."]
        .map(|prefix| renamed(|name| format!("{prefix}{name}")));
    let within = renamed(|name| name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."));
    for scene in prefixed.iter().chain([&within]) {
        assert_eq!(damage(scene), [FindingCode::ConfigMismatch]);
        assert!(scene.quantize(Format::MXFP4).unwrap().loaded_by.contains(&"transformers".into()));
        assert_eq!(names_of(&scene.output()), names_of(&plain.open().unwrap()));
        assert!(as_gguf(scene) == expected);
    }
}

#[test]
fn a_tied_table_may_be_stored_as_the_head() {
    let scene = renamed(|name| name.replace(EMBEDDING, HEAD));
    assert!(damage(&scene).is_empty() && as_gguf(&scene) == as_gguf(&Scene::copy_of(LLAMA)));
    scene.quantize(Format::MXFP4).unwrap();
    assert!(scene.output().info(EMBEDDING).is_ok());
}

#[test]
fn a_stored_head_is_tied_only_if_it_equals_the_embedding() {
    for is_equal in [true, false] {
        let scene = llama_with(|all| {
            let mut head = all.iter().find(|entry| entry.name == EMBEDDING).unwrap().clone();
            *head.bytes.last_mut().unwrap() ^= u8::from(!is_equal);
            all.push(Raw { name: HEAD.into(), ..head });
        });
        for layout in [Layout::MLX, Layout::COMPRESSED_TENSORS] {
            let out = scene.path(&layout.to_string());
            scene.quantize_to(Target::new(&out).layout(layout), Format::MXFP4).unwrap();
            assert_eq!(config_of(&out)["tie_word_embeddings"], is_equal);
            assert!(is_equal || Checkpoint::open(out).unwrap().info(HEAD).is_ok());
        }
    }
}

#[test]
fn no_engine_is_named_for_a_model_that_lacks_a_part() {
    let without = |part: &'static str| {
        move |all: &mut Vec<Raw>| all.retain(|entry| !entry.name.contains(part))
    };
    let emptied = |all: &mut Vec<Raw>| {
        all.iter_mut()
            .filter(|entry| entry.name == UP)
            .for_each(|entry| *entry = raw(UP, "BF16", &[0], []));
    };
    // Only the first family's architecture is known.
    for family in ["llama", "smollm3"] {
        for (scene, words) in [
            (llama_with(without("layernorm")), "layernorm"),
            (llama_with(without("layers.1.")), "1"),
            (llama_with(emptied), UP),
        ] {
            scene.edit_config("model_type", json!(family));
            assert_eq!(damage(&scene).len(), 1);
            let report = scene.quantize(Format::MXFP4).unwrap();
            assert!(
                report.loaded_by.is_empty()
                    && report.warnings.iter().any(|entry| entry.contains(words)),
                "{report}"
            );
        }
    }
}

#[test]
fn biases_must_be_those_that_the_config_declares() {
    let undeclared = llama_with(|all| all.push(dense(&UP.replace("weight", "bias"), &[64])));
    assert_fails(
        undeclared.quantize_to(undeclared.path("a.gguf"), Format::MXFP4),
        &["up_proj.bias"],
    );
    let missing = Scene::copy_of(LLAMA);
    missing.edit_config("mlp_bias", json!(true));
    for scene in [undeclared, missing] {
        assert!(scene.quantize(Format::MXFP4).unwrap().loaded_by.is_empty());
    }
}

#[test]
fn a_pipeline_needs_the_components_that_it_names() {
    let scene = pipeline();
    let index = json!({"_class_name": "FluxPipeline", "vae": ["diffusers", "AutoencoderKL"], "scheduler": ["diffusers", "DDIMScheduler"], "safety_checker": [null, null]});
    scene.write("model_index.json", index.to_string());
    assert_eq!(damage(&scene), []);
    fs::remove_file(scene.source.join("vae/diffusion_pytorch_model.safetensors")).unwrap();
    assert_eq!(damage(&scene), [FindingCode::Incomplete]);
    assert!(scene.quantize(Format::NVFP4).unwrap().loaded_by.is_empty());
}

#[test]
fn a_tokenizer_that_never_arrived_is_damage() {
    let scene = Scene::copy_of(LLAMA);
    for text in ["{\"model\": {\"voc", "version https://git-lfs.github.com/spec/v1\nsize 9\n"] {
        scene.write("tokenizer.json", text);
        assert_eq!(damage(&scene), [FindingCode::Incomplete]);
    }
    assert_fails(scene.quantize(Format::MXFP4), &["tokenizer.json", "LFS"]);
}

#[test]
fn a_file_that_ends_in_zeros_is_damage_unless_they_are_padding() {
    let scene = Scene::copy_of(LLAMA);
    let mut bytes = fs::read(scene.source.join("model.safetensors")).unwrap();
    let half = bytes.len() / 2;
    bytes[half..].fill(0);
    scene.write("model.safetensors", bytes);
    assert_eq!(damage(&scene), [FindingCode::Incomplete]);

    for (zeros, is_damage) in [(16 * 256, false), (16 * 256 + 100, true)] {
        let mut table = dense("table.weight", &[64, 128]);
        table.bytes[64 * 256 - zeros..].fill(0);
        assert_eq!(!damage(&Scene::file(file_of(&[table]))).is_empty(), is_damage);
    }
}
