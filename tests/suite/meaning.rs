//! Stored values that mean more than their layout says: decoded right, or not at all.

use microscale::{Checkpoint, Plan};
use serde_json::{Value, json};

use crate::support::*;

/// With more settings in its quantization config.
fn with_settings(fixture: &str, settings: &Value) -> Scene {
    let scene = Scene::copy_of(format!("fixtures/layouts/{fixture}/model"));
    let mut quantization = config_of(&scene.source)["quantization_config"].take();
    quantization.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    scene.edit_config("quantization_config", quantization);
    scene
}

fn warnings(scene: &Scene) -> microscale::Result<String> {
    Ok(Plan::dequantize(&scene.open()?, &scene.out, None)?.report().warnings.join("\n"))
}

#[test]
fn a_setting_that_alters_weights_is_refused_by_name() {
    let rotation =
        |key: &str| json!({"algo_config": [{"name": "awq"}, {"name": "rotation", key: true}]});
    let in_group = |weights| json!({"config_groups": {"g": {"weights": weights}}});
    for (fixture, settings, word) in [
        ("quark", rotation("online_r1_rotation"), "rotation"),
        ("quark", rotation("r4"), "rotation"),
        ("quark", json!({"algo_config": [{"name": "new"}]}), "new"),
        ("quark", json!({"export": {"swizzled_scales": true}}), "swizzled_scales"),
        ("deepseek", json!({"weight_order": "interleaved"}), "weight_order"),
        ("gpt-oss", json!({"extra": {"hadamard_size": 32}}), "extra"),
        ("gpt-oss", json!({"passes": ["hadamard"]}), "passes"),
        ("quark", json!({"a.b": {"hadamard": true}}), "hadamard"),
        (
            "ct-mxfp4",
            json!({"transform_config": {"config_groups": {"u": {"type": "x"}}}}),
            "transform",
        ),
        ("ct-mxfp4", json!({"sparsity_config": {"format": "bitmask"}}), "sparsity_config"),
        ("ct-mxfp4", in_group(json!({"num_bits": 4, "symmetric": false})), "zero points"),
    ] {
        let scene = with_settings(fixture, &settings);
        assert_fails(warnings(&scene), &[word, "does not decode"]);
        let alone = Checkpoint::open(scene.source.join("model.safetensors")).unwrap();
        assert!(alone.tensors().iter().all(|tensor| tensor.format().is_none()), "{settings}");
    }
}

#[test]
fn a_setting_that_is_off_or_folded_in_passes_and_an_unknown_one_is_refused() {
    let offline =
        json!({"name": "rotation", "r1": true, "r2": true, "r4": false, "online_config": null});
    let known = json!({"algo_config": [offline, {"name": "gptq"}], "transform_config": {"a": {}}});
    assert!(warnings(&with_settings("quark", &known)).is_ok());
    let unsparse = json!({"sparsity_config": {"format": "dense"}, "rotation": "None"});
    assert!(warnings(&with_settings("ct-mxfp4", &unsparse)).is_ok());
    let unknown =
        with_settings("quark", &json!({"idea": 5, "note": {"text": "no rotation was used"}}));
    assert_fails(warnings(&unknown), &["`idea`, `note`", "remove them"]);
    assert!(unknown.open().unwrap().tensors().iter().any(|tensor| tensor.format().is_some()));
}

#[test]
fn auto_round_has_compressed_tensors_weights_under_its_own_config() {
    for (fixture, data_type, group_size) in [("ct-mxfp4", "mx_fp", 32), ("ct-nvfp4", "nv_fp", 16)] {
        let scene = Scene::copy_of(format!("fixtures/layouts/{fixture}/model"));
        let expected = scene.open().unwrap().array(UP).unwrap();
        let mut settings = json!({
            "quant_method": "auto-round", "packing_format": "auto_round:llm_compressor", "bits": 4,
            "sym": true, "data_type": data_type, "group_size": group_size, "iters": 0,
        });
        scene.edit_config("quantization_config", settings.clone());
        assert!(scene.open().unwrap().array(UP).unwrap() == expected && warnings(&scene).is_ok());
        settings["data_type"] = "mx_int".into();
        scene.edit_config("quantization_config", settings);
        assert_fails(warnings(&scene), &["auto-round"]);
    }
}

#[test]
fn a_tensor_that_alters_its_module_is_refused_by_name() {
    let config = json!({"quantization_config": {"quant_method": "modelopt"}});
    let packed =
        [raw("p.weight", "U8", &[1, 16], [0; 16]), raw("p.weight_scale", "U8", &[1, 1], [127])];
    for weight in [&packed[..], &[dense("p.weight", &[1, 32])]] {
        for leaf in ["input_rotation", "pre_quant_scale"] {
            let tensors = [weight, &[dense(&format!("p.{leaf}"), &[32])]].concat();
            assert_fails(warnings(&Scene::model(config.clone(), &tensors)), &["p.weight", leaf]);
        }
    }
}

#[test]
fn plain_fp8_decodes_under_every_shape_of_its_scales() {
    // Both hold 1, 2, 4, 8.
    let types = [("F8_E4M3", [0x38, 0x40, 0x48, 0x50]), ("F8_E5M2", [0x3C, 0x40, 0x44, 0x48])];
    let cases: [(&[usize], &[usize], [f32; 4]); 7] = [
        (&[2, 2], &[], [3.0, 6.0, 12.0, 24.0]),
        (&[2, 2], &[2], [3.0, 6.0, 20.0, 40.0]),
        (&[2, 2], &[2, 1], [3.0, 6.0, 20.0, 40.0]),
        (&[2, 2], &[1, 2], [3.0, 10.0, 12.0, 40.0]),
        (&[2, 2, 1], &[1], [3.0, 6.0, 12.0, 24.0]),
        (&[2, 2, 1], &[2], [3.0, 6.0, 20.0, 40.0]),
        (&[2, 2, 1], &[2, 2], [3.0, 10.0, 28.0, 72.0]),
    ];
    let methods = ["modelopt", "quark", "compressed-tensors", "fp8", "mxfp8"];
    for (method, (dtype, codes)) in methods.into_iter().zip(types.into_iter().cycle()) {
        for (shape, scale_shape, expected) in cases {
            let scales = &[3.0, 5.0, 7.0, 9.0][..scale_shape.iter().product()];
            let tensors = [
                raw("p.weight", dtype, shape, codes),
                in_f32("p.weight_scale", scale_shape, scales),
            ];
            let config = json!({"quantization_config": {"quant_method": method}});
            let source = Scene::model(config, &tensors).open().unwrap();
            assert_eq!(names_of(&source), ["p.weight"]);
            let values = source.array("p.weight").unwrap();
            assert_eq!(values.as_slice().unwrap(), expected, "{method} {scale_shape:?}");
        }
    }
}

#[test]
fn fp8_under_scales_that_fit_neither_rows_nor_columns_is_not_decoded() {
    for method in ["modelopt", "fp8"] {
        for shape in [&[3][..], &[3, 1], &[1, 3], &[4]] {
            let scales = vec![1.0; shape.iter().product()];
            let tensors = [
                raw("p.weight", "F8_E4M3", &[2, 4], [0x38; 8]),
                in_f32("p.weight_scale_inv", shape, &scales),
            ];
            let config = json!({"quantization_config": {"quant_method": method}});
            let values =
                Scene::model(config, &tensors).open().and_then(|entry| entry.array("p.weight"));
            assert!(values.is_err(), "{method} {shape:?}");
        }
    }
}

#[test]
fn a_rotated_model_is_refused_even_where_its_weights_are_dense() {
    let config = json!({"quantization_config": {"quant_method": "quark", "hadamard": true}});
    let source = Scene::model(config, &[dense(UP, &[2, 32]), dense("norm", &[32])]).open().unwrap();
    assert_fails(source.array(UP), &["hadamard"]);
    assert!(source.array("norm").is_ok());
}
