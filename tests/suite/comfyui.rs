//! ComfyUI's files. The Python tests hold their values against comfy-kitchen's.

use std::fs;

use microscale::{Checkpoint, Format, Layout, Plan, Target};
use serde_json::{Value, json};

use crate::support::*;

const QKV: &str = "double_blocks.0.img_attn.qkv.weight";
/// E4M3's code for 1.
const ONE: u8 = 0x38;

fn marker(settings: Value) -> Raw {
    let text = settings.to_string();
    raw("p.comfy_quant", "U8", &[text.len()], text)
}

/// Sixteen rows, each of which starts with the codes of 0.5 and 1.
fn nvfp4_parts() -> Vec<Raw> {
    vec![
        raw("p.weight", "U8", &[16, 8], [0x12; 128]),
        raw("p.weight_scale", "F8_E4M3", &[128, 4], [ONE; 512]),
        in_f32("p.weight_scale_2", &[], &[2.0]),
    ]
}

fn with_settings(settings: Value) -> Scene {
    Scene::file(file_of(&[nvfp4_parts(), vec![marker(settings)]].concat()))
}

#[test]
fn the_first_code_is_in_the_high_nibble() {
    let values =
        with_settings(json!({"format": "nvfp4"})).open().unwrap().array("p.weight").unwrap();
    assert_eq!([values[[15, 0]], values[[15, 1]]], [1.0, 2.0]);
}

#[test]
fn codes_survive_the_way_there_and_back_on_any_threads() {
    // Several bands of 128 rows, and rows that end within a block.
    let tensors = [dense(QKV, &[700, 1001]), dense("img_in.weight", &[8, 64])];
    for format in [Format::NVFP4, Format::MXFP8_E4M3] {
        let scene = Scene::file(file_with_metadata(json!({"title": "mine"}), &tensors));
        scene.quantize(format).unwrap();
        let written = [1, 3].map(|threads| {
            let path = scene.path(&format!("{threads}.safetensors"));
            let target = Target::new(&path).layout(Layout::COMFYUI);
            on_threads(threads, || Plan::relayout(&scene.output(), target)?.run()).unwrap();
            path
        });
        assert!(fs::read(&written[0]).unwrap() == fs::read(&written[1]).unwrap());

        let comfy = Checkpoint::open(&written[0]).unwrap();
        let back = scene.path("back.safetensors");
        assert_eq!(comfy.layout(), Layout::COMFYUI);
        assert!(comfy.tensor(QKV).unwrap() == scene.output().tensor(QKV).unwrap());
        let rows = |checkpoint: &Checkpoint| checkpoint.tensor_slice(QKV, 100..300).unwrap();
        assert!(rows(&comfy) == rows(&scene.output()));

        Plan::dequantize(&comfy, &back, None).unwrap().run().unwrap();
        let back = Checkpoint::open(back).unwrap();
        assert_eq!(names_of(&back), [QKV, "img_in.weight"]);
        assert_eq!(back.metadata()["title"], "mine");
        assert!(!back.metadata().contains_key("_quantization_metadata"));
    }
}

#[test]
fn older_fp8_files_are_a_source() {
    let scene = Scene::file(file_of(&[
        raw("scaled_fp8", "F8_E4M3", &[0], []),
        raw(QKV, "F8_E4M3", &[16, 32], [ONE; 512]),
        in_f32("double_blocks.0.img_attn.qkv.scale_weight", &[], &[3.0]),
        raw("double_blocks.0.img_mlp.0.weight", "F8_E4M3", &[16, 32], [ONE; 512]),
    ]));
    let target = Target::new(&scene.out).layout(Layout::COMFYUI);
    let report = scene.quantize_to(target, Format::MXFP8_E4M3).unwrap();
    assert_eq!(quantized_names(&report), names_of(&scene.output()));
    let mean = |name: &String| scene.output().array(name).unwrap().mean().unwrap();
    assert_eq!(names_of(&scene.output()).iter().map(mean).collect::<Vec<_>>(), [3.0, 1.0]);
}

#[test]
fn what_would_be_misread_is_listed_but_not_decoded() {
    let listing = json!({"layers": {"p": {"format": "nvfp4"}}}).to_string();
    let of_modelopt = json!({
        "_quantization_metadata": listing,
        "quantization_config": json!({"quant_method": "modelopt"}).to_string(),
    });
    for (scene, words) in [
        (Scene::file(file_with_metadata(of_modelopt, &nvfp4_parts())), "ModelOpt"),
        (with_settings(json!({"format": "int4_svd"})), "int4_svd"),
        (with_settings(json!({"format": "nvfp4", "hadamard": true})), "hadamard"),
    ] {
        assert_fails(scene.open().unwrap().array("p.weight"), &["p.weight", words]);
    }
}

#[test]
fn a_malformed_layer_is_named() {
    let nvfp4 = marker(json!({"format": "nvfp4"}));
    let replaced = |part: Raw| {
        let mut parts = [nvfp4_parts(), vec![nvfp4.clone()]].concat();
        parts.retain(|entry| entry.name != part.name);
        Scene::file(file_of(&[parts, vec![part]].concat()))
    };
    for (scene, words) in [
        (replaced(raw("p.weight_scale", "F8_E4M3", &[16, 1], [ONE; 16])), "[16, 1]"),
        (replaced(raw("p.weight", "U8", &[128], [0; 128])), "[128]"),
        (replaced(raw("p.comfy_quant", "U8", &[1], *b"{")), "JSON"),
        (with_settings(json!({})), "`format`"),
        (with_settings(json!({"format": "mxfp8"})), "mxfp8"),
        (with_settings(json!({"format": "nvfp4", "orig_shape": [17, 16]})), "orig_shape"),
    ] {
        assert_fails(scene.open(), &["model.safetensors", "p.", words]);
    }
}

#[test]
fn a_layers_settings_are_carried_over_or_refused() {
    let settings = json!({"format": "nvfp4", "full_precision_matrix_mult": true});
    let mut tensors = [nvfp4_parts(), vec![marker(settings.clone())]].concat();
    tensors.iter_mut().for_each(|tensor| tensor.name.insert_str(0, "blocks.0."));
    let scene = Scene::file(file_of(&tensors));
    let out = scene.path("out.safetensors");
    Plan::relayout(&scene.open().unwrap(), Target::new(&out).layout(Layout::COMFYUI))
        .unwrap()
        .run()
        .unwrap();
    assert!(String::from_utf8_lossy(&fs::read(out).unwrap()).contains(&settings.to_string()));

    let unknown = with_settings(json!({"format": "nvfp4", "a_later_idea": 2}));
    assert_fails(unknown.open().unwrap().array("p.weight"), &["a_later_idea"]);
}
