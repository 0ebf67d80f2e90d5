//! The scales of activations and of the cache: carried over, or named as dropped.

use std::collections::BTreeMap;
use std::path::Path;

use microscale::ndarray::Array;
use microscale::{
    Activations, Checkpoint, Format, Layout, Plan, Quantizer, Recipe, Target, TensorRef,
};
use serde_json::{Value, json};

use crate::support::*;

const ATTENTION: &str = "model.layers.0.self_attn";

/// Modules in ModelOpt's NVFP4, and scalars beside them.
fn modelopt(modules: &[String], scalars: &[(String, f32)], mut settings: Value) -> Scene {
    let module = |name: &String| {
        [
            raw(&format!("{name}.weight"), "U8", &[64, 32], [0x35; 2048]),
            raw(&format!("{name}.weight_scale"), "F8_E4M3", &[64, 4], [0x38; 256]),
            in_f32(&format!("{name}.weight_scale_2"), &[], &[1.0]),
        ]
    };
    let scalars = scalars.iter().map(|(name, value)| in_f32(name, &[], &[*value]));
    let tensors: Vec<_> = modules.iter().flat_map(module).chain(scalars).collect();
    settings["quant_method"] = "modelopt".into();
    Scene::model(json!({"model_type": "llama", "quantization_config": settings}), &tensors)
}

fn attention(scalars: &[(&str, f32)], settings: Value) -> Scene {
    let within = |name| format!("{ATTENTION}.{name}");
    let scalars: Vec<_> = scalars.iter().map(|&(name, value)| (within(name), value)).collect();
    modelopt(&["k_proj", "v_proj"].map(within), &scalars, settings)
}

const SCALES: [(&str, f32); 4] = [
    ("k_proj.input_scale", 0.25),
    ("v_proj.input_scale", 0.5),
    ("k_proj.k_scale", 3.0),
    ("v_proj.v_scale", 5.0),
];

/// Returns the warnings.
fn convert(source: &Path, out: &Path, layout: Layout) -> String {
    let source = Checkpoint::open(source).unwrap();
    let plan = Plan::relayout(&source, Target::new(out).layout(layout)).unwrap();
    plan.run().unwrap().warnings.join("\n")
}

/// By their names within the attention.
fn scales_in(folder: &Path) -> Value {
    let scales = raws_of(folder)
        .into_iter()
        .filter(|tensor| tensor.dtype == "F32" && !tensor.name.contains("weight"));
    let entry = |tensor: Raw| {
        let value = f32::from_le_bytes(tensor.bytes.try_into().unwrap());
        (tensor.name.replace(&format!("{ATTENTION}."), ""), value)
    };
    json!(scales.map(entry).collect::<BTreeMap<_, _>>())
}

#[test]
fn scales_reach_compressed_tensors_directly_and_by_way_of_native() {
    let scene = attention(&SCALES, json!({"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}));
    let warnings = convert(&scene.source, &scene.out, Layout::COMPRESSED_TENSORS);
    assert!(!warnings.contains("drops") && !warnings.contains("does not"), "{warnings}");
    let expected = json!({
        "k_proj.input_global_scale": 4.0, "k_scale": 3.0,
        "v_proj.input_global_scale": 2.0, "v_scale": 5.0,
    });
    assert_eq!(scales_in(&scene.out), expected);
    let quantization = &config_of(&scene.out)["quantization_config"];
    assert_eq!(quantization["config_groups"]["group_0"]["input_activations"]["dynamic"], "local");
    assert_eq!(quantization["kv_cache_scheme"]["num_bits"], 8);

    for (source, name) in [(&scene.source, "first"), (&scene.out, "second")] {
        let native = scene.path(name);
        let back = scene.path(&format!("{name}-back"));
        assert_eq!(convert(source, &native, Layout::NATIVE), "");
        assert_eq!(Checkpoint::open(&native).unwrap().tensors().len(), 2);
        convert(&native, &back, Layout::COMPRESSED_TENSORS);
        assert_eq!((scales_in(&back), config_of(&back)), (expected.clone(), config_of(&scene.out)));
    }
}

#[test]
fn scales_that_have_no_place_or_no_use_are_named() {
    let mut spoilt = SCALES;
    (spoilt[0].1, spoilt[2].1) = (0.0, f32::NAN);
    let other = json!({"quant_algo": "W4A8_NVFP4_FP8", "kv_cache_quant_algo": "NVFP4"});
    for (scene, layout) in [
        (attention(&SCALES, json!({})), Layout::MLX),
        (attention(&SCALES, other), Layout::COMPRESSED_TENSORS),
        (attention(&SCALES[1..3], json!({})), Layout::COMPRESSED_TENSORS),
        (attention(&spoilt, json!({})), Layout::COMPRESSED_TENSORS),
    ] {
        let warnings = convert(&scene.source, &scene.out, layout);
        assert!(warnings.contains("input_scale`") && warnings.contains("k_scale`"), "{warnings}");
        let config = config_of(&scene.out).to_string();
        assert!(!config.contains("input_activations") && !config.contains("kv_cache"));
        assert_eq!(scales_in(&scene.out), json!({}));

        let source = scene.open().unwrap();
        let plan = Plan::dequantize(&source, scene.path("dense"), None).unwrap();
        assert_eq!(plan.report().warnings.iter().filter(|text| text.contains("drops")).count(), 2);
    }
}

#[test]
fn input_factors_survive_a_way_through_gguf() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(Format::NVFP4).unwrap();
    let tensors = raws_of(&scene.out);
    let modules = tensors.iter().filter_map(|tensor| tensor.name.strip_suffix("weight_packed"));
    let scale = |module: &str| {
        in_f32(
            &format!("{module}input_global_scale"),
            &[1],
            &[if module.contains("mlp") { 8.0 } else { 2.0 }],
        )
    };
    let scales: Vec<_> = modules.map(scale).collect();
    scene.write("model.safetensors", file_of(&[tensors, scales.clone()].concat()));
    scene.edit_config("quantization_config", json!({"quant_method": "compressed-tensors"}));

    let [gguf, again, back] = ["a.gguf", "b.gguf", "back"].map(|name| scene.path(name));
    convert(&scene.source, &gguf, Layout::GGUF);
    convert(&gguf, &again, Layout::GGUF);
    convert(&again, &back, Layout::COMPRESSED_TENSORS);
    let found = raws_of(&back);
    for Raw { name, bytes, .. } in scales {
        assert!(found.iter().any(|tensor| tensor.name == name && tensor.bytes == bytes), "{name}");
    }
}

#[test]
fn dynamic_activations_stay_declared_or_are_named() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(Recipe::new(Format::MXFP4).activations(Activations::Dynamic)).unwrap();
    let [native, back] = ["native", "back"].map(|name| scene.path(name));
    convert(&scene.out, &native, Layout::NATIVE);
    convert(&native, &back, Layout::COMPRESSED_TENSORS);
    assert_eq!(config_of(&back), config_of(&scene.out));
    assert!(convert(&scene.out, &scene.path("mlx"), Layout::MLX).contains("quantize activations"));
}

#[test]
fn each_vendors_declaration_of_activations_is_understood() {
    let torchao =
        |class| json!({"quant_method": "torchao", "quant_type": {"default": {"_type": class}}});
    let parts = [
        raw("p.weight", "F8_E4M3", &[1, 32], [0x38; 32]),
        raw("p.weight_scale_inv", "U8", &[1, 1], [127]),
    ];
    let dynamic = |method| json!({"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": [1, 32]});
    for (method, is_carried) in [("mxfp8", true), ("fp8", false)] {
        let scene = Scene::model(json!({"quantization_config": dynamic(method)}), &parts);
        let warnings = convert(&scene.source, &scene.out, Layout::COMPRESSED_TENSORS);
        assert_eq!(config_of(&scene.out).to_string().contains("input_activations"), is_carried);
        assert_eq!(warnings.contains("quantize activations"), !is_carried, "{warnings}");
    }
    for (class, is_named) in
        [("NVFP4WeightOnlyConfig", false), ("Float8DynamicActivationConfig", true)]
    {
        let scene = Scene::copy_of("fixtures/layouts/torchao/model");
        scene.write("config.json", json!({"quantization_config": torchao(class)}).to_string());
        let warnings = convert(&scene.source, &scene.out, Layout::NATIVE);
        assert_eq!(warnings.contains("quantize activations"), is_named, "{warnings}");
    }
}

#[test]
fn only_a_static_fp8_cache_keeps_its_scales_and_native_holds_them_alone() {
    let scheme = |kind| json!({"kv_cache_scheme": {"num_bits": 8, "type": kind}});
    let quark =
        |dtype| json!({"kv_cache_quant_config": {"*": {"output_tensors": {"dtype": dtype}}}});
    for (settings, count) in
        [(scheme("float"), 2), (scheme("int"), 0), (quark("fp8_e4m3"), 2), (quark("int8"), 0)]
    {
        let scene = attention(&SCALES[2..], settings);
        let name = "native";
        convert(&scene.source, &scene.path(name), Layout::NATIVE);
        convert(&scene.path(name), &scene.out, Layout::COMPRESSED_TENSORS);
        assert_eq!(scales_in(&scene.out).as_object().unwrap().len(), count);
        assert!(config_of(&scene.out).to_string().contains("kv_cache") == (count > 0));
    }
}

#[test]
fn a_saved_tensor_is_never_taken_for_a_scale() {
    let scene = Scene::empty();
    let scalar = Array::from_elem(1, 2.0_f32);
    let weight = Quantizer::new(Format::NVFP4).quantize(&random(&[1, 16], 0)).unwrap();
    let scalars = ["p.input_scale", "p.k_scale"].map(|name| (name, TensorRef::from(&scalar)));
    microscale::save(&scene.out, scalars.into_iter().chain([("p.weight", (&weight).into())]))
        .unwrap();
    assert_eq!(names_of(&scene.output()), ["p.input_scale", "p.k_scale", "p.weight"]);
}
