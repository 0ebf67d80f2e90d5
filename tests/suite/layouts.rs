//! Reading what other tools wrote, and moving between layouts.

use std::fs;
use std::path::Path;

use microscale::ndarray::{Axis, Slice};
use microscale::{
    Activations, Checkpoint, DenseType, Format, Layout, Plan, Recipe, Result, Target, compare,
};
use serde_json::json;

use crate::support::*;

fn fixture(name: &str) -> Checkpoint {
    Checkpoint::open(format!("fixtures/layouts/{name}/model")).unwrap()
}

fn relayout(source: &Checkpoint, out: &Path, layout: Layout) -> Result<Checkpoint> {
    Plan::relayout(source, Target::new(out).layout(layout))?.run()?;
    Checkpoint::open(out)
}

#[test]
fn every_fixture_decodes_and_dequantizes_to_its_expected_values() {
    let mut seen = Vec::new();
    for folder in fs::read_dir("fixtures/layouts").unwrap().map(|entry| entry.unwrap().path()) {
        let scene = Scene::empty();
        let model = Checkpoint::open(folder.join("model")).unwrap();
        Plan::dequantize(&model, &scene.out, Some(DenseType::F32)).unwrap().run().unwrap();
        let plain = scene.output();
        let expected = Checkpoint::open(folder.join("expected.safetensors")).unwrap();
        assert_eq!((plain.layout(), plain.tensors().len()), (Layout::DENSE, model.tensors().len()));
        for name in expected.tensors().iter().map(|tensor| tensor.name()) {
            let found = model.array(name).unwrap();
            let expected = expected.array(name).unwrap();
            // compressed-tensors decodes to bf16, and others multiply NVFP4's factors in another order.
            let tolerance = match (model.info(name).unwrap().format(), model.layout()) {
                (Some(Format::NVFP4), layout) if layout == Layout::COMPRESSED_TENSORS => {
                    2_f32.powi(-7)
                }
                (Some(Format::NVFP4), _) => 2_f32.powi(-22),
                _ => 0.0,
            };
            assert_eq!(found.shape(), expected.shape());
            assert!(
                found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance * b.abs()),
                "{folder:?} {name}"
            );
            assert_eq!(plain.array(name).unwrap(), found);
        }
        assert!(plain.tensors().iter().all(|tensor| !tensor.name().contains("input_scale")));
        seen.push(model.layout());
    }
    for layout in Layout::ALL {
        let needs_none = ["native", "other", "dense"].contains(&&*layout.to_string());
        assert!(seen.contains(layout) != needs_none, "no fixture is detected as `{layout}`");
    }
}

#[test]
fn each_layout_goes_by_the_name_of_its_fixture() {
    for entry in fs::read_dir("fixtures/layouts").unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let expected = if name.starts_with("ct-") { "compressed-tensors" } else { &name };
        let found = fixture(&name).layout();
        assert_eq!(found, expected.parse().unwrap(), "the first claim in `Layout::ALL` wins");
    }
}

#[test]
fn deepseeks_tiles_are_mx_blocks_only_if_they_are_one_row_of_32() {
    let parts = [
        raw("p.weight", "F8_E4M3", &[1, 32], [0x38; 32]),
        raw("p.weight_scale_inv", "U8", &[1, 1], [128]),
    ];
    for (rows, format) in [(1, Some(Format::MXFP8_E4M3)), (32, None)] {
        let settings = json!({"quant_method": "fp8", "weight_block_size": [rows, 32]});
        let source = Scene::model(json!({"quantization_config": settings}), &parts).open().unwrap();
        assert_eq!(source.info("p.weight").unwrap().format(), format);
        assert_eq!(source.array("p.weight").unwrap().sum(), 64.0);
    }
}

#[test]
fn parts_that_contradict_the_config_are_refused() {
    let mlx = |bits, mode| json!({"quantization": {"bits": bits, "group_size": 32, "mode": mode}});
    let codes = raw("p.weight", "U32", &[1, 4], [0; 16]);
    let blocks = [codes.clone(), raw("p.scales", "U8", &[1, 1], [127])];
    assert!(Scene::model(mlx(4, "mxfp4"), &blocks).open().is_ok());
    assert_fails(Scene::model(mlx(8, "mxfp8"), &blocks).open(), &["p.weight"]);
    for (bits, biases) in [(8, 1), (4, 2)] {
        let affine = [codes.clone(), dense("p.scales", &[1, 1]), dense("p.biases", &[1, biases])];
        assert_fails(
            Scene::model(mlx(bits, "affine"), &affine).open(),
            &["p.weight", "do not fit"],
        );
    }
    let modelopt =
        json!({"quantization_config": {"quant_method": "modelopt", "quant_algo": "MXFP8"}});
    let four_bits =
        [raw("p.weight", "U8", &[1, 16], [0; 16]), raw("p.weight_scale", "U8", &[1, 1], [127])];
    assert_fails(Scene::model(modelopt, &four_bits).open(), &["p.weight"]);
}

#[test]
fn mlx_stores_nvfp4s_factor_as_the_largest_magnitude() {
    let parts = [
        raw("p.weight", "U32", &[1, 2], [0x77; 8]),
        raw("p.scales", "U8", &[1, 1], [0x7E]),
        in_f32("p.global_scale", &[], &[10.5]),
    ];
    let config = json!({"quantization": {"bits": 4, "group_size": 16, "mode": "nvfp4"}});
    assert_eq!(
        Scene::model(config, &parts).open().unwrap().array("p.weight").unwrap()[[0, 0]],
        10.5
    );
}

#[test]
fn a_users_metadata_outlives_the_native_layout() {
    let scene = Scene::empty();
    let weight = dense(UP, &[1, 32]);
    let entry = json!({"dtype": "BF16", "shape": [1, 32], "data_offsets": [0, 64]});
    let header = json!({"__metadata__": {"author": "kept"}, UP: entry}).to_string();
    scene.write("model.safetensors", with_header(&header, &weight.bytes));
    scene.quantize(Format::MXFP4).unwrap();
    Plan::dequantize(&scene.output(), scene.path("plain"), None).unwrap().run().unwrap();
    let bytes = fs::read(scene.path("plain/model.safetensors")).unwrap().escape_ascii().to_string();
    assert!(bytes.contains("kept") && !bytes.contains("microscale"), "{bytes}");
}

#[test]
fn typed_scales_tell_their_own_block_length() {
    let parts = [
        raw("w", "F8_E4M3", &[1, 128], [0x38; 128]),
        raw("w_scale", "F8_E8M0", &[1, 2], [127, 128]),
    ];
    let values = Scene::model(json!({}), &parts).open().unwrap().array("w").unwrap();
    assert_eq!((values[[0, 63]], values[[0, 64]]), (1.0, 2.0));
}

#[test]
fn our_default_mxfp4_has_the_bytes_of_compressed_tensors() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(Format::MXFP4).unwrap();
    assert_eq!(compare(&fixture("ct-mxfp4"), &scene.output()).unwrap().error.max_error(), 0.0);
    assert_eq!(config_of(&scene.out)["quantization_config"]["ignore"], json!(["lm_head"]));
}

#[test]
fn converting_there_and_back_keeps_every_byte() {
    for name in ["ct-mxfp4", "ct-mxfp8"] {
        let scene = Scene::empty();
        let source = fixture(name);
        let mlx = relayout(&source, &scene.path("mlx"), Layout::MLX).unwrap();
        let native = relayout(&mlx, &scene.path("native"), Layout::NATIVE).unwrap();
        let back = relayout(&native, &scene.out, Layout::COMPRESSED_TENSORS).unwrap();
        for name in source
            .tensors()
            .iter()
            .filter(|tensor| tensor.format().is_some())
            .map(|tensor| tensor.name())
        {
            assert!(
                [&mlx, &native, &back]
                    .iter()
                    .all(|other| other.tensor(name).unwrap() == source.tensor(name).unwrap())
            );
        }
    }
}

#[test]
fn gguf_has_the_same_values_with_the_rows_of_keys_interleaved() {
    for format in [Format::MXFP4, Format::NVFP4] {
        let scene = Scene::copy_of(LLAMA);
        scene
            .quantize_to(
                Target::new(&scene.out).layout(Layout::NATIVE),
                Recipe::new(format).keep("*.q_proj"),
            )
            .unwrap();
        let gguf = relayout(&scene.output(), &scene.path("model.gguf"), Layout::GGUF).unwrap();
        assert_eq!(gguf.tensor("blk.0.ffn_up.weight").unwrap(), scene.output().tensor(UP).unwrap());
        for (item, theirs) in [("q_proj", "attn_q"), ("k_proj", "attn_k")] {
            let rows =
                scene.output().array(&format!("model.layers.1.self_attn.{item}.weight")).unwrap();
            let order: Vec<_> = (0..rows.shape()[0])
                .map(|row| row / 16 * 16 + row % 2 * 8 + row % 16 / 2)
                .collect();
            assert_eq!(
                gguf.array(&format!("blk.1.{theirs}.weight")).unwrap(),
                rows.select(Axis(0), &order)
            );
        }
        assert_eq!(gguf.info("output_norm.weight").unwrap().encoding(), "f32");
        let stretches = gguf.array("rope_freqs.weight").unwrap();
        assert_eq!((stretches[0], stretches[7]), (1.0, 8.0));
    }
}

#[test]
fn a_dense_gpt_oss_goes_back_into_its_layout() {
    let experts = |name: &str, shape| dense(&format!("model.layers.0.mlp.experts.{name}"), shape);
    let tensors = [
        experts("gate_up_proj", &[2, 64, 64]),
        experts("down_proj", &[2, 32, 64]),
        experts("down_proj_bias", &[2, 64]),
    ];
    let scene = Scene::model(json!({"model_type": "gpt_oss"}), &tensors);
    assert_eq!(scene.quantize(Format::MXFP4).unwrap().layout, Layout::GPT_OSS);
    let source = scene.open().unwrap();
    let name = &tensors[0].name;
    let quantizer = microscale::Quantizer::new(Format::MXFP4)
        .scale_rule(microscale::ScaleRule::Even)
        .block_axis(Axis(1));
    let expected = quantizer.quantize(&source.array(name).unwrap()).unwrap();
    assert_eq!(scene.output().tensor(name).unwrap(), expected);
    assert_eq!(scene.output().tensor_at(name, 1).unwrap(), expected.index_outer(1).unwrap());
    assert_eq!(
        scene.output().array(&tensors[2].name).unwrap(),
        source.array(&tensors[2].name).unwrap()
    );
}

#[test]
fn a_range_of_rows_is_read_alone() {
    let torchao = fixture("torchao");
    let name = "swizzled.weight";
    let expected =
        torchao.array(name).unwrap().slice_axis(Axis(0), Slice::from(120..130)).to_owned();
    assert_eq!(torchao.tensor_slice(name, 120..130).unwrap().dequantize::<f32>(), expected);
    assert_eq!(torchao.array_slice::<f32>(name, 120..130).unwrap(), expected);
    assert_fails(torchao.tensor_slice(name, 120..131), &[name, "120..131"]);
}

#[test]
fn parts_may_lie_in_different_shards_and_experts_have_a_factor_each() {
    let factors: Vec<_> = [1.0_f32, 0.5].iter().flat_map(|factor| factor.to_le_bytes()).collect();
    let parts = [
        raw("e.weight", "U8", &[2, 1, 8], [0x77; 16]),
        raw("e.weight_scale", "F8_E4M3", &[2, 1, 1], [0x40; 2]),
        raw("e.weight_scale_2", "F32", &[2], factors),
    ];
    let scene =
        Scene::sharded(json!({"quantization_config": {"quant_method": "modelopt"}}), &parts);
    let values = scene.open().unwrap().array("e.weight").unwrap();
    assert_eq!((values[[0, 0, 15]], values[[1, 0, 0]]), (12.0, 6.0));
}

#[test]
fn safetensors_own_six_bit_types_are_read() {
    let parts = [
        raw("w", "F6_E2M3", &[1, 4], [0x08, 0x44, 0x7F]),
        raw("w_scale", "F8_E8M0", &[1, 1], [128]),
    ];
    let values = Scene::model(json!({}), &parts).open().unwrap().array("w").unwrap();
    assert_eq!(values.as_slice().unwrap(), [2.0, 4.0, -6.0, 15.0]);
}

#[test]
fn nothing_is_guessed() {
    let six_bits =
        [raw("p.weight", "U8", &[1, 24], [0; 24]), raw("p.weight_scale", "U8", &[1, 1], [127])];
    assert_fails(Scene::model(json!({}), &six_bits).open(), &["p.weight", "config.json"]);
    let quark = json!({"quantization_config": {"quant_method": "quark"}});
    assert_fails(
        Scene::model(quark.clone(), &six_bits).open(),
        &["p.weight", "mxfp6-e2m3", "mxfp6-e3m2"],
    );
    assert_fails(Scene::model(quark, &six_bits[..1]).open(), &["p.weight_scale", "missing"]);

    let gptq = [raw("p.qweight", "I32", &[1, 1], [0; 4]), raw("p.scales", "F16", &[1, 1], [0; 2])];
    let scene = Scene::model(json!({"quantization_config": {"quant_method": "gptq"}}), &gptq);
    assert!(scene.open().unwrap().tensors()[0].encoding().contains("gptq"));
    assert_fails(scene.open().unwrap().array("p.weight"), &["p.weight", "gptq"]);
}

#[test]
fn codes_of_an_unknown_scheme_are_no_numbers_whatever_their_name() {
    let config = json!({"quantization_config": {"quant_method": "zeta"}});
    let positions = raw("position_ids", "I32", &[1, 2], [0, 0, 0, 0, 1, 0, 0, 0]);
    for (dtype, row_len) in [("U8", 4), ("F8_E4M3", 4), ("I16", 2), ("I32", 1)] {
        let parts = [raw("p.trellis", dtype, &[2, row_len], [33; 8]), positions.clone()];
        let scene = Scene::model(config.clone(), &parts);
        let source = scene.open().unwrap();
        assert_fails(source.array("p.trellis"), &["p.trellis", "zeta"]);
        assert_fails(Plan::dequantize(&source, &scene.out, None), &["p.trellis", "zeta"]);
        assert_eq!(source.array("position_ids").unwrap().sum(), 1.0);
    }
}

#[test]
fn what_a_layout_cannot_hold_is_refused_with_a_way_out() {
    let scene = Scene::copy_of(LLAMA);
    let to = |layout| Target::new(&scene.out).layout(layout);
    assert_fails(
        scene.quantize_to(to(Layout::MLX), Format::MXINT8),
        &["mxint8", "it holds", "native"],
    );
    assert_fails(
        scene.quantize_to(to(Layout::GPT_OSS), Format::MXFP4),
        &["llama", "Layout::NATIVE"],
    );
    let uncalibrated = scene.quantize(Recipe::new(Format::NVFP4).activations(Activations::Dynamic));
    let message = uncalibrated.unwrap_err().to_string();
    assert!(message.contains("calibrated") && !message.contains("native"), "{message}");
    assert_fails(
        relayout(&fixture("ct-nvfp4"), &scene.out, Layout::MLX),
        &["without loss", "factor"],
    );
    assert_fails(
        relayout(&fixture("deepseek"), &scene.out, Layout::NATIVE),
        &["wo.weight", "fp8 tiles"],
    );
    fs::remove_file(scene.source.join("tokenizer.json")).unwrap();
    assert_fails(scene.quantize_to(scene.path("x.gguf"), Format::MXFP4), &["tokenizer.json"]);
    assert!(scene.neighbours().is_empty());
}

#[test]
fn quantizing_twice_warns() {
    let report =
        Scene::copy_of("fixtures/layouts/ct-mxfp4/model").quantize(Format::MXFP8_E4M3).unwrap();
    assert!(report.warnings[0].contains("twice") && report.error.unwrap().max_error() == 0.0);
}

#[test]
fn quantized_experts_under_other_names_never_pass_for_numbers() {
    let parts = [
        raw("m.down_proj", "F8_E4M3", &[1, 2, 2], [0x40; 4]),
        raw("m.down_proj_scale_inv", "U8", &[1, 1, 1], [128]),
    ];
    let tiled =
        json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    assert_eq!(
        Scene::model(tiled, &parts).open().unwrap().array("m.down_proj").unwrap().sum(),
        16.0
    );
    let quark = json!({"quantization_config": {"quant_method": "quark"}});
    assert_fails(Scene::model(quark, &parts).open().unwrap().array("m.down_proj"), &["quark"]);
}

#[test]
fn converting_says_when_a_factor_is_inverted() {
    let scene = Scene::empty();
    let source = fixture("modelopt");
    let plan = Plan::relayout(&source, Target::new(&scene.out).layout(Layout::COMPRESSED_TENSORS))
        .unwrap();
    assert!(plan.report().warnings[0].contains("reciprocal"));
}
