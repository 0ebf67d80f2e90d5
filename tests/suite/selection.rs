//! Which tensors are quantized, for real model families.

use microscale::half::f16;
use microscale::ndarray::Axis;
use microscale::{Checkpoint, DenseType, Format, Layout, Plan, Recipe, Report, Target};
use serde_json::json;

use crate::support::*;

fn quantized(report: &Report) -> Vec<&str> {
    report
        .tensors
        .iter()
        .filter(|tensor| tensor.format.is_some())
        .map(|tensor| &*tensor.name)
        .collect()
}

#[test]
fn only_linear_layers_are_quantized_and_the_ignore_list_says_so() {
    let matrices = ["embed_tokens.0", "lm_head", "mlp.gate", "mlp.gate_proj", "vision_tower.fc"];
    let mut tensors: Vec<_> =
        matrices.iter().map(|name| dense(&format!("{name}.weight"), &[4, 64])).collect();
    tensors.extend([
        dense("conv.weight", &[2, 2, 32]),
        dense("norm.weight", &[64]),
        dense("odd.weight", &[64, 80]),
    ]);
    let scene = Scene::model(llama_config(), &tensors);
    let report = scene.quantize(Format::MXFP4).unwrap();
    assert_eq!(
        (quantized(&report), scene.output().tensors().len()),
        (vec!["mlp.gate_proj.weight"], tensors.len())
    );
    assert!(report.to_string().contains("width 80 is not a multiple of 32"));
    let ignored =
        json!(["lm_head", "mlp.gate", "odd", r"re:(.*\.)?vision_tower\..*", "vision_tower.fc"]);
    assert_eq!(config_of(&scene.out)["quantization_config"]["ignore"], ignored);
}

#[test]
fn fused_experts_are_quantized_along_their_input_axis_or_reported() {
    for (gate_up, down, axis) in [([2, 96, 64], [2, 32, 96], 1), ([2, 64, 96], [2, 96, 32], 2)] {
        let experts = [
            dense("m.experts.gate_up_proj", &gate_up),
            dense("m.experts.down_proj", &down),
            dense(UP, &[2, 32]),
        ];
        let scene = Scene::model(llama_config(), &experts);
        assert_eq!(
            scene.quantize_to(scene.path("usual"), Format::MXFP4).unwrap().quantized_share,
            1.0
        );
        scene.quantize_to(Target::new(&scene.out).layout(Layout::NATIVE), Format::MXFP4).unwrap();
        assert_eq!(
            scene.output().info("m.experts.down_proj").unwrap().block_axis(),
            Some(Axis(axis))
        );
    }
    let scene =
        Scene::model(llama_config(), &[dense("m.experts.odd", &[2, 32, 32]), dense(UP, &[2, 32])]);
    assert!(scene.quantize(Format::MXFP4).unwrap().warnings[0].contains("NOT quantized"));
}

#[test]
fn conv1d_weights_have_their_input_first() {
    let scene =
        Scene::model(json!({"model_type": "gpt2"}), &[dense("h.0.attn.c_attn.weight", &[32, 96])]);
    assert_fails(scene.quantize(Format::MXFP4), &["Conv1D", "Layout::NATIVE"]);
    scene.quantize_to(Target::new(&scene.out).layout(Layout::NATIVE), Format::MXFP4).unwrap();
    assert_eq!(scene.output().tensors()[0].block_axis(), Some(Axis(0)));
}

#[test]
fn fused_layers_share_a_format_and_a_factor_across_shards() {
    let names = ["a.q_proj", "a.k_proj", "a.o_proj", "m.gate_proj", "m.up_proj"]
        .map(|name| format!("{name}.weight"));
    let scene = Scene::sharded(llama_config(), &names.each_ref().map(|name| dense(name, &[2, 32])));
    scene.quantize(Recipe::new(Format::NVFP4).set("*.q_proj", Format::MXFP8_E4M3)).unwrap();
    let [q, k, o, gate, up] = names.map(|name| scene.output().tensor(&name).unwrap());
    assert_eq!(
        [q.format(), k.format(), o.format()],
        [Format::MXFP8_E4M3, Format::MXFP8_E4M3, Format::NVFP4]
    );
    assert!(gate.factors() == up.factors() && gate.factors() != o.factors());
    assert_eq!(config_of(&scene.out)["quantization_config"]["format"], "mixed-precision");
}

#[test]
fn the_last_pattern_wins_and_a_useless_one_is_an_error() {
    let scene = Scene::copy_of(LLAMA);
    let recipe = || Recipe::new(Format::MXINT8);
    assert_fails(scene.quantize(recipe().keep("*.up_porj")), &["*.up_porj", "up_proj"]);
    assert_fails(scene.quantize(recipe().keep("*")), &["nothing is left"]);
    assert_fails(
        scene.quantize(recipe().set("*norm*", Format::MXFP4)),
        &["*norm*", "norm, bias or scalar"],
    );
    let report = scene.quantize(recipe().keep("*").set("*embed*", Format::MXFP4)).unwrap();
    assert_eq!(
        (quantized(&report), report.layout),
        (vec!["model.embed_tokens.weight"], Layout::NATIVE)
    );
}

#[test]
fn a_bare_file_has_every_float_matrix_quantized() {
    let scene = Scene::empty();
    scene.write(
        "t.safetensors",
        file_of(&[dense("a", &[2, 3, 40]), dense("b", &[40]), dense("lm_head.weight", &[2, 32])]),
    );
    assert_eq!(quantized(&scene.quantize(Format::MXFP4).unwrap()), ["a"]);
}

#[test]
fn a_rule_for_powers_of_two_passes_nvfp4_by() {
    use microscale::ScaleRule::{Floor, Mse};

    let scene = Scene::copy_of(LLAMA);
    for (rule, of_nvfp4) in [(Floor, None), (Mse, Some(Mse))] {
        let recipe = Recipe::new(Format::MXFP4).scale_rule(rule).set("*.down_proj", Format::NVFP4);
        let report = scene.quantize_to(scene.path(&rule.to_string()), recipe).unwrap();
        for tensor in report.tensors.iter().filter(|tensor| tensor.format.is_some()) {
            let expected = if tensor.name.contains("down_proj") { of_nvfp4 } else { Some(rule) };
            assert_eq!(tensor.scale_rule, expected);
        }
    }
    assert_fails(scene.quantize(Recipe::new(Format::NVFP4).scale_rule(Floor)), &["power-of-two"]);
}

#[test]
fn a_dense_type_is_for_every_float_that_stays_dense() {
    let values = random(&[64], 1).into_raw_vec_and_offset().0;
    let tensors = |extreme: f32| {
        [
            in_f32("embed_tokens.weight", &[2, 32], &values),
            in_f32("norm.weight", &[1], &[extreme]),
            raw("positions", "I32", &[1], [1, 2, 3, 4]),
            dense(UP, &[2, 32]),
        ]
    };
    let scene = Scene::model(json!({"dtype": "float32"}), &tensors(0.1));
    let recipe = Recipe::new(Format::MXINT8).dtype(DenseType::F16);
    scene.quantize(recipe.clone()).unwrap();
    let output = scene.output();
    let encodings: Vec<_> = output.tensors().iter().map(|tensor| tensor.encoding()).collect();
    assert_eq!(encodings, ["f16", "mxint8", "f16", "i32"]);
    let narrowed = values.iter().map(|&value| f16::from_f32(value).to_f32());
    assert!(output.array("embed_tokens.weight").unwrap().into_iter().eq(narrowed));
    assert_eq!(config_of(&scene.out)["dtype"], "float16");

    let scene = Scene::model(llama_config(), &tensors(1e6));
    assert_fails(scene.quantize(recipe), &["norm.weight", "beyond the range of f16"]);
}

#[test]
fn a_dense_type_spares_what_llama_cpp_needs_in_f32() {
    let scene = Scene::copy_of(LLAMA);
    let mut source = scene.source.clone();
    for (dtype, name) in [(DenseType::F32, "first.gguf"), (DenseType::F16, "second.gguf")] {
        let out = scene.path(name);
        let recipe = Recipe::new(Format::MXFP4).keep("*emb*").dtype(dtype);
        Plan::quantize(&Checkpoint::open(source).unwrap(), &out, recipe).unwrap().run().unwrap();
        let output = Checkpoint::open(&out).unwrap();
        let encoding = |name| output.info(name).unwrap().encoding();
        assert_eq!(encoding("token_embd.weight"), dtype.to_string());
        assert_eq!(encoding("output_norm.weight"), "f32");
        source = out;
    }
}

#[test]
fn reasons_and_warnings_have_codes_in_json() {
    let tensors = [
        dense("a.k_proj.weight", &[2, 40]),
        dense("a.q_proj.weight", &[2, 32]),
        dense("b.weight", &[2, 32]),
        dense("embed_tokens.weight", &[2, 32]),
        dense("m.experts.odd", &[2, 32, 32]),
        dense(UP, &[2, 32]),
    ];
    let scene = Scene::model(llama_config(), &tensors);
    let report = json!(scene.quantize(Recipe::new(Format::MXFP4).keep("b")).unwrap());
    let codes = report["tensors"].as_array().unwrap().iter().map(|entry| &entry["kept_code"]);
    assert_eq!(
        json!(codes.collect::<Vec<_>>()),
        json!(["ragged-rows", "fused", "pattern", "embedding", "unknown-axis", null])
    );
    assert_eq!(
        report["warning_codes"],
        json!(["experts-kept", "engine-left-out", "engine-left-out"])
    );
    assert_eq!(report["warnings"].as_array().unwrap().len(), 3);
}

#[test]
fn a_pattern_needs_no_plain_text() {
    let scene = Scene::copy_of(LLAMA);
    let recipe = Recipe::new(Format::MXFP4)
        .keep("*")
        .set("*{up,down}_pro[j]", Format::NVFP4)
        .keep("*.1.*.down_????");
    assert_eq!(quantized_names(&scene.quantize(recipe).unwrap()).len(), 5);
}
