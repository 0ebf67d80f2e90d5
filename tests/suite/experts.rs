//! Experts in every form that they are stored in, and through every layout.

use microscale::half::bf16;
use microscale::ndarray::{Array3, ArrayD, ArrayView2, Axis, Ix3, concatenate, s};
use microscale::{
    Checkpoint, DenseType, Format, Layout, Plan, Quantizer, Recipe, ScaleRule, Target, compare,
};
use serde_json::{Value, json};

use crate::support::*;

const EXPERTS: usize = 3;
const HIDDEN: usize = 64;
const INNER: usize = 96;
const BLOCK: &str = "model.layers.0.mlp";

/// The gates, ups and downs, each `[experts, out, in]`.
fn projections() -> [Array3<f32>; 3] {
    let shapes = [[EXPERTS, INNER, HIDDEN], [EXPERTS, INNER, HIDDEN], [EXPERTS, HIDDEN, INNER]];
    std::array::from_fn(|index| {
        let values = random(&shapes[index], index as u64).mapv(|v| bf16::from_f32(v).to_f32());
        values.into_dimensionality::<Ix3>().unwrap()
    })
}

/// The same weights as a family stores them, with its config.
fn stored_as(family: &str) -> (Value, Vec<Raw>) {
    let [gate, up, down] = projections();
    let halves = concatenate![Axis(1), gate, up];
    let mut interleaved = halves.clone();
    interleaved.slice_mut(s![.., ..;2, ..]).assign(&gate);
    interleaved.slice_mut(s![.., 1..;2, ..]).assign(&up);
    let transposed = |stack: &Array3<f32>| stack.clone().permuted_axes([0, 2, 1]).into_dyn();
    let flat =
        |stack: ArrayD<f32>| stack.to_shape(vec![EXPERTS * INNER, HIDDEN]).unwrap().into_owned();
    let named: Vec<(String, ArrayD<f32>)> = match family {
        "qwen3_moe" => [("gate", gate), ("up", up), ("down", down)]
            .iter()
            .flat_map(|(name, stack)| {
                let expert = move |e| {
                    (
                        format!("experts.{e}.{name}_proj.weight"),
                        stack.index_axis(Axis(0), e).to_owned().into_dyn(),
                    )
                };
                (0..EXPERTS).map(expert)
            })
            .collect(),
        "granitemoe" => vec![
            ("input_linear.weight".into(), halves.into_dyn()),
            ("output_linear.weight".into(), down.into_dyn()),
        ],
        "llama4_text" | "unheard_of" => {
            vec![
                ("experts.gate_up_proj".into(), transposed(&halves)),
                ("experts.down_proj".into(), transposed(&down)),
            ]
        }
        "gpt_oss" => {
            vec![
                ("experts.gate_up_proj".into(), transposed(&interleaved)),
                ("experts.down_proj".into(), transposed(&down)),
            ]
        }
        "dbrx" => vec![
            ("experts.mlp.w1".into(), flat(gate.into_dyn())),
            ("experts.mlp.v1".into(), flat(up.into_dyn())),
            ("experts.mlp.w2".into(), flat(transposed(&down))),
        ],
        _ => vec![
            ("experts.gate_up_proj".into(), halves.into_dyn()),
            ("experts.down_proj".into(), down.into_dyn()),
        ],
    };
    let tensors = named.iter().map(|(name, values)| in_bf16(&format!("{BLOCK}.{name}"), values));
    (json!({"model_type": family, "ffn_config": {"moe_num_experts": EXPERTS}}), tensors.collect())
}

const FAMILIES: [&str; 7] =
    ["qwen3_moe", "granitemoe", "llama4_text", "gpt_oss", "dbrx", "qwen3_5_moe_text", "unheard_of"];
const NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

fn scene_of(family: &str) -> Scene {
    let (config, tensors) = stored_as(family);
    Scene::model(config, &tensors)
}

fn to(scene: &Scene, name: &str, layout: Layout) -> Target {
    Target::new(scene.path(name)).layout(layout)
}

fn rounded(matrix: ArrayView2<'_, f32>) -> ArrayD<f32> {
    Quantizer::new(Format::MXFP4)
        .scale_rule(ScaleRule::Even)
        .quantize(&matrix)
        .unwrap()
        .dequantize()
}

#[test]
fn every_form_is_split_along_its_inputs_and_joined_again() {
    for family in FAMILIES {
        let scene = scene_of(family);
        let report = scene
            .quantize_to(to(&scene, "out", Layout::COMPRESSED_TENSORS), Format::MXFP4)
            .unwrap();
        assert_eq!(report.quantized_share, 1.0, "{family}");
        for (name, stack) in NAMES.into_iter().zip(projections()) {
            for (expert, matrix) in stack.outer_iter().enumerate() {
                let found =
                    scene.output().array(&format!("{BLOCK}.experts.{expert}.{name}.weight"));
                assert_eq!(found.unwrap(), rounded(matrix), "{family} {name} {expert}");
            }
        }

        // The native layout rounds the same blocks without moving them.
        scene.quantize_to(to(&scene, "native", Layout::NATIVE), Format::MXFP4).unwrap();
        Plan::dequantize(&scene.output(), scene.path("plain"), None).unwrap().run().unwrap();
        let [native, plain] =
            ["native", "plain"].map(|name| Checkpoint::open(scene.path(name)).unwrap());
        assert_eq!(names_of(&plain), names_of(&scene.open().unwrap()), "{family}");
        for name in names_of(&plain) {
            assert_eq!(
                plain.array(&name).unwrap(),
                native.array(&name).unwrap(),
                "{family} {name}"
            );
        }
        let comparison = compare(&scene.open().unwrap(), &scene.output()).unwrap();
        assert!(comparison.only_in_candidate.is_empty() && comparison.only_in_reference.is_empty());
        assert!(
            (comparison.error.snr_db() - report.error.unwrap().snr_db()).abs() < 1e-3,
            "{family}"
        );
    }
}

#[test]
fn every_form_is_stacked_for_mlx_and_converts_without_loss() {
    for family in ["qwen3_moe", "granitemoe", "llama4_text", "gpt_oss"] {
        let scene = scene_of(family);
        scene.quantize_to(to(&scene, "out", Layout::MLX), Format::MXFP4).unwrap();
        let module = if family.ends_with("moe") { "switch_mlp" } else { "experts" };
        for (name, stack) in NAMES.into_iter().zip(projections()) {
            let found = scene.output().array(&format!("{BLOCK}.{module}.{name}.weight")).unwrap();
            assert!(
                found
                    .outer_iter()
                    .zip(stack.outer_iter())
                    .all(|(found, entry)| found == rounded(entry))
            );
        }

        let layout = if family == "gpt_oss" { Layout::GPT_OSS } else { Layout::COMPRESSED_TENSORS };
        scene.quantize_to(to(&scene, "direct", layout), Format::MXFP4).unwrap();
        Plan::relayout(&scene.output(), to(&scene, "converted", layout)).unwrap().run().unwrap();
        // A card that has passed through MLX names its library.
        assert!(
            without_card(&scene.path("direct")) == without_card(&scene.path("converted")),
            "{family}"
        );
        let direct = Checkpoint::open(scene.path("direct")).unwrap();
        Plan::relayout(&direct, to(&scene, "back", Layout::MLX)).unwrap().run().unwrap();
        assert!(contents(&scene.path("back")) == contents(&scene.out), "{family}");
    }
}

#[test]
fn transposed_fp8_tiles_are_quantized_along_their_inputs() {
    let fp8 = |name: &str, shape: [usize; 3]| {
        let codes: Vec<_> =
            (0..shape.iter().product()).map(|n: usize| (n * n % 113) as u8).collect();
        let tiles = [shape[0], shape[1].div_ceil(128), shape[2].div_ceil(128)];
        let scales: Vec<_> =
            (1..=tiles.iter().product()).flat_map(|n: usize| (n as f32).to_le_bytes()).collect();
        let name = format!("{BLOCK}.experts.{name}");
        [
            raw(&name, "F8_E4M3", &shape, codes),
            raw(&format!("{name}_scale_inv"), "F32", &tiles, scales),
        ]
    };
    let config = json!({
        "model_type": "qwen3_vl_moe",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    });
    let scene = Scene::model(
        config,
        &[fp8("gate_up_proj", [2, 64, 320]), fp8("down_proj", [2, 160, 64])].concat(),
    );
    scene.quantize(Format::MXFP4).unwrap();
    let fused = scene.open().unwrap().array(&format!("{BLOCK}.experts.gate_up_proj")).unwrap();
    let found = scene.output().array(&format!("{BLOCK}.experts.1.up_proj.weight")).unwrap();
    assert_eq!(found, rounded(fused.slice(s![1, .., 160..]).t()));
}

#[test]
fn experts_larger_than_a_window_give_the_same_bytes_on_any_threads() {
    let tensors = [
        dense(&format!("{BLOCK}.experts.gate_up_proj"), &[2, 1056, 2112]),
        dense(&format!("{BLOCK}.experts.down_proj"), &[2, 1056, 1056]),
    ];
    let scene = Scene::model(json!({"model_type": "gpt_oss"}), &tensors);
    let [one, three] = [1, 3].map(|threads| {
        let target = to(&scene, &threads.to_string(), Layout::MLX);
        on_threads(threads, || scene.quantize_to(target.clone(), Format::MXFP4).unwrap());
        contents(target.path())
    });
    assert!(one == three);
    let fused = scene.open().unwrap().array(&tensors[0].name).unwrap();
    let ups = Checkpoint::open(scene.path("1"))
        .unwrap()
        .array(&format!("{BLOCK}.experts.up_proj.weight"))
        .unwrap();
    assert_eq!(ups.index_axis(Axis(0), 1), rounded(fused.slice(s![1, .., 1..;2]).t()));
}

#[test]
fn the_gate_and_up_of_an_expert_share_a_factor_that_is_theirs_alone() {
    let scene = scene_of("granitemoe");
    scene.quantize(Format::NVFP4).unwrap();
    let [gates, ups, _] = projections();
    for expert in 0..EXPERTS {
        let entry = [&gates, &ups]
            .map(|stack| stack.index_axis(Axis(0), expert).fold(0.0_f32, |a, v| a.max(v.abs())));
        for name in &NAMES[..2] {
            let tensor =
                scene.output().tensor(&format!("{BLOCK}.experts.{expert}.{name}.weight")).unwrap();
            assert!(
                (tensor.factors()[0].apply(2688.0) / entry[0].max(entry[1]) - 1.0).abs() < 1e-6
            );
        }
    }
}

#[test]
fn experts_that_become_one_tensor_are_kept_together() {
    let (config, mut tensors) = stored_as("qwen3_moe");
    tensors.push(dense("model.layers.0.self_attn.o_proj.weight", &[4, 64]));
    let scene = Scene::model(config, &tensors);
    let recipe = || Recipe::new(Format::MXFP4).keep("*.experts.1.down_proj");
    let packed = |name, layout| {
        let report = scene.quantize_to(to(&scene, name, layout), recipe()).unwrap();
        report.tensors.iter().filter(|tensor| tensor.format.is_some()).count()
    };
    assert_eq!(packed("native", Layout::NATIVE), 3 * EXPERTS);
    assert_eq!(packed("mlx", Layout::MLX), 2 * EXPERTS + 1);
    assert_eq!(packed("out", Layout::COMPRESSED_TENSORS), 1);
    let downs = Checkpoint::open(scene.path("mlx"))
        .unwrap()
        .array(&format!("{BLOCK}.switch_mlp.down_proj.weight"));
    assert_eq!(downs.unwrap(), projections()[2].clone().into_dyn());
}

#[test]
fn a_bad_weight_is_named_by_its_place_in_the_source() {
    let (config, mut tensors) = stored_as("llama4_text");
    let position = (2 * HIDDEN + 5) * 2 * INNER + INNER + 7;
    tensors[0].bytes[2 * position..][..2].copy_from_slice(&bf16::NAN.to_le_bytes());
    assert_fails(
        Scene::model(config, &tensors).quantize(Format::MXFP4),
        &["experts.gate_up_proj", "[2, 5, 103]"],
    );
}

#[test]
fn an_incomplete_set_of_experts_is_not_stacked() {
    let (config, mut tensors) = stored_as("qwen3_moe");
    tensors.remove(1);
    let scene = Scene::model(config, &tensors);
    assert_fails(scene.quantize_to(to(&scene, "out", Layout::MLX), Format::MXFP4), &["full set"]);
}

#[test]
fn what_mlx_lm_did_is_undone_or_refused() {
    let layer = "model.layers.0";
    let norm = format!("{layer}.input_layernorm.weight");
    let convolution = format!("{layer}.linear_attn.conv1d.weight");
    let (_, mut tensors) = stored_as("qwen3_moe");
    tensors.push(in_bf16(&norm, &ArrayD::from_shape_fn(vec![4], |at| at[0] as f32 / 4.0)));
    tensors.push(dense(&convolution, &[8, 1, 4]));
    let scene = Scene::model(json!({"model_type": "qwen3_next"}), &tensors);
    scene.quantize_to(to(&scene, "out", Layout::MLX), Format::MXFP4).unwrap();
    assert_eq!(scene.output().array(&norm).unwrap().as_slice().unwrap(), [1.0, 1.25, 1.5, 1.75]);
    assert_eq!(scene.output().info(&convolution).unwrap().shape(), [8, 4, 1]);

    let kept = Plan::dequantize(&scene.output(), scene.path("kept"), Some(DenseType::Bf16))
        .unwrap()
        .run()
        .unwrap();
    assert!(kept.warnings[0].contains("mlx-lm's tensor names"));
    let kept = Checkpoint::open(scene.path("kept")).unwrap();
    assert_eq!(names_of(&kept), names_of(&scene.output()));
    for (name, source) in [("a", scene.output()), ("b", kept)] {
        Plan::dequantize_to_transformers(&source, scene.path(name), None).unwrap().run().unwrap();
        let plain = Checkpoint::open(scene.path(name)).unwrap();
        let original = scene.open().unwrap();
        assert_eq!(
            (names_of(&plain), config_of(&scene.path(name))),
            (names_of(&original), config_of(&scene.source))
        );
        assert!(
            [&norm, &convolution]
                .iter()
                .all(|name| plain.array(name).unwrap() == original.array(name).unwrap())
        );
    }

    let stranger = Scene::copy_of(&scene.out);
    stranger.edit_config("model_type", json!("unheard_of"));
    assert_fails(stranger.quantize(Format::MXFP4), &["mlx-lm", "unheard_of", "original model"]);
}

#[test]
fn a_router_that_mlx_holds_packed_is_decoded_for_other_engines() {
    let router = format!("{BLOCK}.gate.weight");
    let (config, mut tensors) = stored_as("qwen3_moe");
    tensors.push(dense(&router, &[EXPERTS, HIDDEN]));
    let scene = Scene::model(config, &tensors);
    let recipe = Recipe::new(Format::MXFP4).set("*.gate", Format::MXFP4);
    scene.quantize_to(to(&scene, "out", Layout::MLX), recipe).unwrap();

    let source = scene.output();
    let target = to(&scene, "other", Layout::COMPRESSED_TENSORS);
    assert_eq!(Plan::relayout(&source, target).unwrap().run().unwrap().loaded_by.len(), 2);
    let converted = Checkpoint::open(scene.path("other")).unwrap();
    assert_eq!(converted.info(&router).unwrap().format(), None);
    assert_eq!(converted.array(&router).unwrap(), source.array(&router).unwrap());
}

#[test]
fn a_model_whose_tower_mlx_lm_dropped_becomes_its_language_model_or_is_refused() {
    let name = "model.layers.0.mlp.up_proj.weight";
    let restore = |model_type: &str| {
        let text = json!({"model_type": format!("{model_type}_text")});
        let config = json!({"model_type": model_type, "text_config": text, "eos_token_id": 7});
        let scene = Scene::model(config, &[dense(&format!("language_model.{name}"), &[4, 32])]);
        scene.quantize_to(to(&scene, "out", Layout::MLX), Format::MXFP4).unwrap();
        let report = Plan::dequantize_to_transformers(&scene.output(), scene.path("plain"), None)
            .and_then(Plan::run);
        (scene, report)
    };
    let (scene, report) = restore("gemma3");
    assert!(report.unwrap().warnings[0].contains("language model alone"));
    assert_eq!(names_of(&Checkpoint::open(scene.path("plain")).unwrap()), [name]);
    let expected = json!({"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "eos_token_id": 7});
    assert_eq!(config_of(&scene.path("plain")), expected);
    assert_fails(restore("llama4").1, &["towers", "original model"]);
}

#[test]
fn any_layout_is_read_packed_as_it_would_be_decoded_for_transformers() {
    for model in ["llama", "mixtral", "granitemoe", "gpt_oss"] {
        let scene = fit_for_gguf(model);
        for (out, format) in [("folder", Format::NVFP4), ("model.gguf", Format::MXFP4)] {
            scene.quantize_to(scene.path(out), format).unwrap();
            let source = Checkpoint::open(scene.path(out)).unwrap();
            let dense = scene.path(&format!("{out}-dense"));
            let plan =
                Plan::dequantize_to_transformers(&source, &dense, Some(microscale::DenseType::F32));
            plan.unwrap().run().unwrap();
            let dense = Checkpoint::open(dense).unwrap();

            let read = microscale::TransformersModel::new(source).unwrap();
            assert!(read.tensors().map(|(name, _)| name).eq(names_of(&dense)));
            for (name, _) in read.tensors() {
                let expected = dense.array(name).unwrap();
                assert_eq!(read.array_as::<f32>(name).unwrap(), expected, "{model} {out} {name}");
                let matrices = read.matrices(name).unwrap();
                let is_expert = name.contains("experts") && !name.ends_with("bias");
                assert!(!(is_expert && matrices.is_empty()), "{model} {out} {name}");
                let values = matrices.iter().flat_map(|entry| entry.dequantize::<f32>());
                assert!(matrices.is_empty() || values.eq(expected), "{model} {out} {name}");
            }
        }
    }
}
