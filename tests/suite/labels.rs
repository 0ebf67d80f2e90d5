//! What the config of an output tells its engines, and what they need left dense.

use microscale::{
    Checkpoint, DenseType, Format, Layout, Plan, Recipe, Report, Target, TensorFactor, WarningCode,
};
use serde_json::{Value, json};

use crate::support::*;

fn quantization(scene: &Scene) -> Value {
    config_of(&scene.out)["quantization_config"].take()
}

fn packed(report: &Report) -> Vec<&str> {
    let packed = report.tensors.iter().filter(|tensor| tensor.format.is_some());
    packed.map(|tensor| &*tensor.name).collect()
}

#[test]
fn compressed_tensors_gets_the_groups_that_it_writes_itself() {
    for (format, fixture) in [
        (Format::MXFP4, "ct-mxfp4"),
        (Format::MXFP6_E2M3, "ct-mxfp6"),
        (Format::MXFP8_E4M3, "ct-mxfp8"),
        (Format::NVFP4, "ct-nvfp4"),
    ] {
        let scene = Scene::copy_of(LLAMA);
        scene.quantize(format).unwrap();
        let theirs = config_of(format!("fixtures/layouts/{fixture}/model").as_ref());
        let [entry, theirs] = [&quantization(&scene), &theirs["quantization_config"]];
        for key in ["quant_method", "format", "quantization_status", "ignore"] {
            assert_eq!(entry[key], theirs[key], "{format} {key}");
        }
        let [entry, theirs] = [entry, theirs].map(|all| &all["config_groups"]["group_0"]);
        for key in ["targets", "format", "weights", "input_activations"] {
            assert_eq!(entry[key], theirs[key], "{format} {key}");
        }
        let types = |folder: &std::path::Path| {
            let all =
                raws_of(folder).into_iter().map(|entry| (entry.name, (entry.dtype, entry.shape)));
            all.collect::<std::collections::BTreeMap<_, _>>()
        };
        assert_eq!(types(&scene.out), types(format!("fixtures/layouts/{fixture}/model").as_ref()));
    }
}

#[test]
fn a_head_is_packed_and_named_unless_it_is_tied() {
    let tensors = [dense(UP, &[32, 32]), dense("lm_head.weight", &[32, 32])];
    let recipe = Recipe::new(Format::MXFP4).set("lm_head", Format::MXFP4);
    let scene = Scene::model(llama_config(), &tensors);
    assert_eq!(packed(&scene.quantize(recipe.clone()).unwrap()), ["lm_head.weight", UP]);
    let entry = quantization(&scene);
    assert_eq!(entry["config_groups"]["group_0"]["targets"], json!(["Linear", "lm_head"]));
    assert_eq!(entry["ignore"], json!([]));

    scene.edit_config("tie_word_embeddings", json!(true));
    let tied = scene.quantize_to(scene.path("tied"), recipe);
    assert!(format!("{tied:?}").contains("tied to the embeddings"), "{tied:?}");
}

#[test]
fn a_head_without_a_tensor_is_ignored_if_anything_tells_of_a_vocabulary() {
    let tensors = [dense(UP, &[32, 32]), dense("model.embed_tokens.weight", &[8, 32])];
    for (config, count, ignored) in [
        (llama_config(), 1, json!([])),
        (llama_config(), 2, json!(["lm_head"])),
        (json!({"model_type": "llama", "vocab_size": 8}), 1, json!(["lm_head"])),
    ] {
        let scene = Scene::model(config, &tensors[..count]);
        scene.quantize(Format::MXFP4).unwrap();
        assert_eq!(quantization(&scene)["ignore"], ignored);
    }
}

#[test]
fn gguf_has_no_factor_for_an_embedding_and_only_the_formats_of_llama_cpp() {
    let scene = Scene::copy_of(LLAMA);
    let recipe = Recipe::new(Format::NVFP4).set("*.embed_tokens", Format::NVFP4);
    assert_fails(scene.quantize_to(scene.path("a.gguf"), recipe.clone()), &["the head too"]);

    let mut tensors = raws_of(&scene.source);
    let embedding = tensors.iter().find(|entry| entry.name.contains("embed_tokens")).unwrap();
    tensors.push(dense("lm_head.weight", &embedding.shape));
    scene.write("model.safetensors", file_of(&tensors));
    scene.edit_config("tie_word_embeddings", json!(false));
    let report = scene.quantize_to(scene.path("a.gguf"), recipe.clone()).unwrap();
    assert!(report.warning_codes.contains(&WarningCode::FactorOmitted));
    let embedding = Checkpoint::open(scene.path("a.gguf")).unwrap().tensor("token_embd.weight");
    assert_eq!(embedding.unwrap().factors(), [TensorFactor::Multiply(1.0)]);

    // One that has a factor is converted to dense values.
    let native = Target::new(&scene.out).layout(Layout::NATIVE);
    scene.quantize_to(native, recipe.dtype(DenseType::F32)).unwrap();
    Plan::relayout(&scene.output(), scene.path("b.gguf")).unwrap().run().unwrap();
    let converted = Checkpoint::open(scene.path("b.gguf")).unwrap();
    assert_eq!(converted.info("token_embd.weight").unwrap().format(), None);
    assert_eq!(microscale::compare(&scene.output(), &converted).unwrap().error.max_error(), 0.0);
    assert_fails(scene.quantize_to(scene.path("c.gguf"), Format::MXFP8_E4M3), &["it holds"]);
}

#[test]
fn what_an_engine_builds_dense_or_takes_apart_stays_dense() {
    for (layout, module) in
        [(Layout::COMPRESSED_TENSORS, "eh_proj"), (Layout::MLX, "self_attn.kv_b_proj")]
    {
        let tensors =
            [dense(UP, &[32, 32]), dense(&format!("model.layers.0.{module}.weight"), &[32, 32])];
        let scene = Scene::model(llama_config(), &tensors);
        let report = scene.quantize_to(Target::new(&scene.out).layout(layout), Format::MXFP4);
        assert_eq!(packed(&report.unwrap()), [UP]);
    }
}

#[test]
fn gpt_oss_packs_whole_blocks_of_experts_and_lists_the_others() {
    let layer = |layer: usize| {
        let named = |name, shape: &[usize]| dense(&format!("model.layers.{layer}.{name}"), shape);
        [
            named("mlp.experts.down_proj", &[2, 32, 64]),
            named("mlp.experts.gate_up_proj", &[2, 64, 64]),
            named("self_attn.o_proj.weight", &[64, 64]),
        ]
    };
    let scene = Scene::model(json!({"model_type": "gpt_oss"}), &[layer(0), layer(1)].concat());
    let report = scene.quantize(Recipe::new(Format::MXFP4).keep("*.1.*.down_proj")).unwrap();
    assert_eq!(packed(&report), [&layer(0)[0].name, &layer(0)[1].name]);
    let dense = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
        "model.layers.1.mlp.experts",
    ];
    let expected = json!({"quant_method": "mxfp4", "modules_to_not_convert": dense});
    assert_eq!(quantization(&scene), expected);
    assert_eq!(config_of(&scene.out)["tie_word_embeddings"], true);
}

#[test]
fn mlx_lm_is_told_whether_a_head_is_tied_where_the_config_was_silent() {
    let tensors = [dense(UP, &[32, 32]), dense("lm_head.weight", &[32, 32])];
    for (count, is_tied) in [(1, true), (2, false)] {
        let scene = Scene::model(llama_config(), &tensors[..count]);
        scene.quantize_to(Target::new(&scene.out).layout(Layout::MLX), Format::MXFP4).unwrap();
        assert_eq!(config_of(&scene.out)["tie_word_embeddings"], is_tied);
    }
}
