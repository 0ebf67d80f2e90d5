//! Telling a damaged checkpoint from a sound one.

use std::fs;

use microscale::{Checkpoint, FindingCode, Format, Layout, Recipe, Target, check};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::*;

const DOWN: &str = "model.layers.1.mlp.down_proj.weight";

/// The code and the tensor of each finding, damage first.
fn findings(checkpoint: &Checkpoint) -> Vec<(FindingCode, String)> {
    let health = check(checkpoint).unwrap();
    let all = health.damage.into_iter().chain(health.warnings);
    all.map(|item| (item.code, item.tensor.unwrap_or_default())).collect()
}

/// A scene whose source is the tiny Llama, quantized.
fn quantized(format: Format, layout: Layout) -> Scene {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize_to(Target::new(&scene.out).layout(layout), format).unwrap();
    Scene::copy_of(&scene.out)
}

/// Writes `pattern` over the start of a stored tensor, `times` times or until it ends.
fn overwrite(scene: &Scene, name: &str, pattern: &[u8], times: usize) {
    let mut tensors = raws_of(&scene.source);
    let bytes = &mut tensors.iter_mut().find(|item| item.name == name).unwrap().bytes;
    bytes.chunks_mut(pattern.len()).take(times).for_each(|item| item.copy_from_slice(pattern));
    scene.write("model.safetensors", file_of(&tensors));
}

#[test]
fn what_other_tools_and_we_write_is_sound() {
    let layouts = fs::read_dir("fixtures/layouts").unwrap();
    for model in layouts.map(|entry| entry.unwrap().path().join("model")) {
        let mut damage = check(&Checkpoint::open(&model).unwrap()).unwrap().damage;
        // That fixture has random bytes for NVFP4.
        damage.retain(|item| {
            !(model.ends_with("gguf/model") && item.code != FindingCode::ConfigMismatch)
        });
        assert!(damage.is_empty(), "{damage:?}");
    }
    for model in ["llama", "gemma3_text", "phi3", "granitemoe", "qwen2_moe", "gpt_oss"] {
        let scene = fit_for_gguf(model);
        let recipe = Recipe::new(Format::NVFP4).keep("*.0.*").set("*.o_proj", Format::MXFP4);
        for layout in [Layout::COMPRESSED_TENSORS, Layout::MLX, Layout::NATIVE] {
            let path = scene.path(&layout.to_string());
            scene.quantize_to(Target::new(&path).layout(layout), recipe.clone()).unwrap();
            assert_eq!(findings(&Checkpoint::open(path).unwrap()), [], "{model} {layout}");
        }
    }
}

#[test]
fn each_fault_of_a_stored_value_is_found_in_its_tensor() {
    use FindingCode::*;

    let mxfp4 = Format::MXFP4;
    let mxfp8 = Format::MXFP8_E4M3;
    let nvfp4 = Format::NVFP4;
    let [nan, zero, negative, tiny] = [f32::NAN, 0.0, -100.0, 1e-9].map(f32::to_le_bytes);
    let cases: [(Format, &str, &[u8], usize, FindingCode); 14] = [
        (mxfp4, "_scale", &[0xFF], 1, NanScale),
        (mxfp4, "_scale", &[0xFE], 1, AbsurdScale),
        (mxfp4, "_scale", &[127 + 10], 1, AbsurdScale),
        (mxfp4, "_scale", &[0], usize::MAX, AbsurdScale),
        (mxfp4, "_packed", &[0x80], usize::MAX, AllZero),
        (mxfp4, "_packed", &[0xF7], usize::MAX, Saturated),
        (mxfp8, "", &[0x7F], 1, NonFinite),
        (nvfp4, "_scale", &[0x7F], 1, NanScale),
        (nvfp4, "_scale", &[0xB8], 1, AbsurdScale),
        (nvfp4, "_scale", &[0], usize::MAX, AbsurdScale),
        (nvfp4, "_global_scale", &nan, 1, AbsurdFactor),
        (nvfp4, "_global_scale", &zero, 1, AbsurdFactor),
        (nvfp4, "_global_scale", &negative, 1, AbsurdFactor),
        (nvfp4, "_global_scale", &tiny, 1, AbsurdFactor),
    ];
    for (format, part, pattern, times, code) in cases {
        let scene = quantized(format, Layout::COMPRESSED_TENSORS);
        overwrite(&scene, &format!("{DOWN}{part}"), pattern, times);
        assert_eq!(findings(&scene.open().unwrap()), [(code, DOWN.into())], "{part} {pattern:?}");
        let is_warning = matches!(code, AllZero | Saturated);
        assert_eq!(check(&scene.open().unwrap()).unwrap().is_sound(), is_warning);
    }
}

#[test]
fn dense_values_scales_of_activations_and_fused_factors_are_checked_too() {
    let scene = quantized(Format::NVFP4, Layout::COMPRESSED_TENSORS);
    let input_scale = "model.layers.0.mlp.up_proj.input_global_scale";
    let mut tensors = raws_of(&scene.source);
    tensors.push(in_f32(input_scale, &[1], &[0.0]));
    scene.write("model.safetensors", file_of(&tensors));
    overwrite(&scene, "model.norm.weight", &[0x80, 0xFF], 1);
    overwrite(&scene, &format!("{UP}_global_scale"), &500_f32.to_le_bytes(), 1);
    let expected = [
        (FindingCode::NonFinite, "model.norm.weight".into()),
        (FindingCode::AbsurdFactor, input_scale.into()),
        (FindingCode::FusedFactorsDiffer, UP.into()),
    ];
    assert_eq!(findings(&scene.open().unwrap()), expected);
}

#[test]
fn a_nan_scale_that_llama_cpp_reads_as_zero_is_damage() {
    let scene = Scene::copy_of(LLAMA);
    overwrite(&scene, UP, &[0x80, 0x3F], usize::MAX);
    scene.quantize_to(scene.path("a.gguf"), Format::NVFP4).unwrap();
    let mut file = fs::read(scene.path("a.gguf")).unwrap();
    let start = file.windows(5).position(|item| item == [0x7E, 0x7E, 0x7E, 0x7E, 0x77]).unwrap();
    file[start] = 0x7F;
    fs::write(scene.path("a.gguf"), file).unwrap();
    let found = findings(&Checkpoint::open(scene.path("a.gguf")).unwrap());
    assert_eq!(found, [(FindingCode::NanScale, "blk.0.ffn_up.weight".into())]);
}

#[test]
fn a_config_that_contradicts_a_tensor_is_damage() {
    let packed = Layout::COMPRESSED_TENSORS;
    let up = "model.layers.0.mlp.up_proj";
    let first = "model.layers.0.mlp.down_proj.weight";
    let cases: [(Layout, &str, Value, &str); 11] = [
        (packed, "/vocab_size", json!(100), "model.embed_tokens.weight"),
        (packed, "/num_hidden_layers", json!(3), "model.layers.2.input_layernorm.weight"),
        (packed, "/num_hidden_layers", json!(1), "model.layers.1.input_layernorm.weight"),
        (packed, "/tie_word_embeddings", json!(false), "lm_head.weight"),
        (packed, "/quantization_config/ignore", json!(["lm_head", up]), UP),
        (packed, "/quantization_config/ignore", json!([r"re:.*\.0\.mlp\.up.*"]), UP),
        (packed, "/quantization_config/config_groups/group_0/weights/group_size", json!(64), first),
        (packed, "/quantization_config", Value::Null, first),
        (packed, "/quantization_config", json!({"format": "float-quantized"}), first),
        (Layout::MLX, "/quantization/bits", json!(8), first),
        (Layout::MLX, "/intermediate_size", json!(32), "model.layers.0.mlp.gate_proj.weight"),
    ];
    for (layout, key, value, tensor) in cases {
        let scene = quantized(Format::MXFP4, layout);
        let mut config = config_of(&scene.source);
        *config.pointer_mut(key).unwrap() = value;
        scene.write("config.json", config.to_string());
        let found = findings(&scene.open().unwrap());
        assert_eq!(found.first(), Some(&(FindingCode::ConfigMismatch, tensor.into())), "{key}");
    }
    for layout in [packed, Layout::MLX] {
        let scene = quantized(Format::MXFP4, layout);
        scene.write("model.safetensors", file_of(&raws_of(LLAMA.as_ref())));
        assert_eq!(
            findings(&scene.open().unwrap())[0],
            (FindingCode::ConfigMismatch, first.into())
        );
    }
}

#[test]
fn other_vendors_scales_and_settings_are_checked() {
    let scene = Scene::copy_of("fixtures/layouts/deepseek/model");
    overwrite(&scene, "wo.weight_scale_inv", &(-0.5_f32).to_le_bytes(), 1);
    assert_eq!(findings(&scene.open().unwrap()), [(FindingCode::AbsurdScale, "wo.weight".into())]);

    let scene = Scene::copy_of("fixtures/layouts/modelopt/model");
    scene.write("hf_quant_config.json", r#"{"quantization": {"quant_algo": "FP8"}}"#);
    assert_eq!(
        findings(&scene.open().unwrap()),
        [(FindingCode::ConfigMismatch, "a.weight".into())]
    );
}

#[test]
fn a_byte_that_is_no_six_bit_code_is_damage() {
    let scene = Scene::copy_of("fixtures/layouts/torchao/model");
    let mut file = fs::read(scene.source.join("model.safetensors")).unwrap();
    let (header_len, header) = SafeTensors::read_metadata(&file).unwrap();
    let (start, _) = header.info("mxfp6-e2m3._weight_qdata").unwrap().data_offsets;
    file[8 + header_len + start] = 0x40;
    scene.write("model.safetensors", file);
    let expected = (FindingCode::InvalidCode, "mxfp6-e2m3.weight".into());
    assert_eq!(findings(&scene.open().unwrap()), [expected]);
}
