//! Scoring one model against another.

use std::collections::BTreeMap;

use microscale::model::{Evaluation, Score, Text};
use microscale::ndarray::{Axis, concatenate};
use microscale::{Activations, Checkpoint, Format, Layout, Plan, Recipe, Result, Target};
use serde_json::{Value, json};

use crate::support::*;

pub const TEXT: &str = include_str!("../../fixtures/text.txt");

pub fn score(reference: &Scene, candidate: &str) -> Result<Score> {
    Evaluation::new(Text::new(TEXT))
        .windows(2)
        .run(&reference.open()?, &Checkpoint::open(reference.path(candidate))?)
}

#[test]
fn a_model_scores_perfectly_against_itself() {
    let score = score(&Scene::copy_of(LLAMA), "the sourcé").unwrap();
    assert_eq!(
        (score.kl, score.top1, score.ppl, score.predictions),
        (0.0, 1.0, score.ppl_original, 1022)
    );
}

#[test]
fn scores_are_those_of_transformers_with_and_without_rounded_activations() {
    let expected = include_str!("../../fixtures/models/scores.json");
    let expected: BTreeMap<String, Value> = serde_json::from_str(expected).unwrap();
    assert_eq!(expected.len(), 5);
    for (name, case) in expected {
        let scene =
            Scene::copy_of(format!("fixtures/layouts/{}/model", case["fixture"].as_str().unwrap()));
        let mut config = config_of(&scene.source);
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] =
            case["inputs"].clone();
        scene.write("config.json", config.to_string());
        let evaluation = Evaluation::new(Text::new(TEXT)).windows(8).window_len(128);
        let found = json!(
            evaluation.run(&Checkpoint::open(LLAMA).unwrap(), &scene.open().unwrap()).unwrap()
        );
        // One input that rounds the other way changes all that follows it.
        let tolerance = if case["inputs"].is_null() { 1e-4 } else { 0.02 };
        for (key, expected) in case["scores"].as_object().unwrap() {
            let ratio = found[key].as_f64().unwrap() / expected.as_f64().unwrap();
            assert!(
                (ratio - 1.0).abs() < tolerance,
                "{name}: {key} is {}, not {expected}",
                found[key]
            );
        }
    }
}

#[test]
fn a_gguf_runs_with_its_own_tokenizer_as_the_folder_does() {
    for model in ["llama", "gemma3_text", "granitemoe", "mixtral"] {
        let scene = with_tokenizer(model);
        Plan::dequantize(&scene.open().unwrap(), scene.path("a.gguf"), None)
            .unwrap()
            .run()
            .unwrap();
        let gguf = Checkpoint::open(scene.path("a.gguf")).unwrap();
        let evaluation = Evaluation::new(Text::new(TEXT));
        let found = evaluation.windows(2).run(&gguf, &scene.open().unwrap()).unwrap();
        let expected = score(&scene, "the sourcé").unwrap();
        assert!(
            found.kl < 1e-6 && (found.ppl_original / expected.ppl - 1.0).abs() < 1e-4,
            "{model}"
        );
    }
}

#[test]
fn the_language_model_of_a_multimodal_one_is_run() {
    let alone = with_tokenizer("gemma3_text");
    let within = with_tokenizer("gemma3_text");
    let mut tensors = raws_of(&alone.source);
    tensors.iter_mut().for_each(|tensor| tensor.name.insert_str(0, "language_model."));
    tensors.push(dense("vision_tower.fc1.weight", &[32, 32]));
    within.write("model.safetensors", file_of(&tensors));
    let config = json!({"model_type": "gemma3", "text_config": config_of(&alone.source)});
    within.write("config.json", config.to_string());
    let [alone, within] = [alone, within].map(|scene| {
        scene
            .quantize_to(Target::new(&scene.out).layout(Layout::COMPRESSED_TENSORS), Format::MXFP4)
            .unwrap();
        score(&scene, "out").unwrap()
    });
    assert!(alone == within && alone.kl > 0.0);
}

#[test]
fn on_text_a_qwen_with_vision_is_the_qwen_without() {
    for (model, outer) in
        [("qwen2", "qwen2_5_vl"), ("qwen3", "qwen3_vl"), ("qwen3_moe", "qwen3_vl_moe")]
    {
        let alone = with_tokenizer(model);
        let within = with_tokenizer(model);
        let mut text = config_of(&alone.source);
        text["model_type"] = format!("{outer}_text").into();
        text["rope_parameters"]["rope_type"] = "mrope".into();
        within.write("config.json", json!({"model_type": outer, "text_config": text}).to_string());
        let [alone, within] = [alone, within].map(|entry| score(&entry, "the sourcé").unwrap());
        assert_eq!(alone, within, "{outer}");
    }
}

#[test]
fn configs_that_mean_the_same_give_the_same_score() {
    let rope = &config_of("fixtures/models/phi3".as_ref())["rope_parameters"];
    let mut misnamed = rope.clone();
    misnamed["rope_type"] = "yarn".into();
    // A window still holds past the context that the model was trained for.
    for (model, key, value) in
        [("phi3", "rope_parameters", misnamed), ("gemma2", "max_position_embeddings", json!(16))]
    {
        let scene = with_tokenizer(model);
        let usual = score(&scene, "the sourcé").unwrap();
        scene.edit_config(key, value);
        assert_eq!(score(&scene, "the sourcé").unwrap(), usual, "{model}");
    }
}

#[test]
fn scaled_rotation_within_a_window_is_refused() {
    let scene = with_tokenizer("gemma3_text");
    let scaled = json!({"sliding_attention": {"rope_type": "linear", "factor": 2.0}});
    scene.edit_config("rope_parameters", scaled);
    assert_fails(score(&scene, "the sourcé"), &["linear", "sliding window"]);
}

#[test]
fn gpt_oss_under_openais_names_is_the_same_model() {
    let usual = with_tokenizer("gpt_oss");
    let checkpoint = usual.open().unwrap();
    let read = |name: &str| checkpoint.array(&format!("model.{name}")).unwrap();
    let mut tensors = vec![
        in_bf16("embedding.weight", &read("embed_tokens.weight")),
        in_bf16("unembedding.weight", &read("embed_tokens.weight")),
        in_bf16("norm.scale", &read("norm.weight")),
    ];
    for layer in 0..2 {
        let read = |name: &str| read(&format!("layers.{layer}.{name}"));
        let fused = |end: &str| {
            let parts = ["q", "k", "v"].map(|entry| read(&format!("self_attn.{entry}_proj.{end}")));
            concatenate(Axis(0), &parts.each_ref().map(|part| part.view())).unwrap()
        };
        let turned = |name: &str| read(name).permuted_axes(&[0, 2, 1][..]);
        let entry = [
            ("attn.norm.scale", read("input_layernorm.weight")),
            ("attn.qkv.weight", fused("weight")),
            ("attn.qkv.bias", fused("bias")),
            ("attn.out.weight", read("self_attn.o_proj.weight")),
            ("attn.out.bias", read("self_attn.o_proj.bias")),
            ("attn.sinks", read("self_attn.sinks")),
            ("mlp.norm.scale", read("post_attention_layernorm.weight")),
            ("mlp.gate.weight", read("mlp.router.weight")),
            ("mlp.gate.bias", read("mlp.router.bias")),
            ("mlp.mlp1_weight", turned("mlp.experts.gate_up_proj")),
            ("mlp.mlp1_bias", read("mlp.experts.gate_up_proj_bias")),
            ("mlp.mlp2_weight", turned("mlp.experts.down_proj")),
            ("mlp.mlp2_bias", read("mlp.experts.down_proj_bias")),
        ];
        tensors
            .extend(entry.map(|(name, entry)| in_bf16(&format!("block.{layer}.{name}"), &entry)));
    }
    let config = json!({
        "num_hidden_layers": 2, "num_experts": 3, "experts_per_token": 2, "vocab_size": 288,
        "hidden_size": 32, "intermediate_size": 32, "swiglu_limit": 0.8, "head_dim": 16,
        "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 20,
        "initial_context_length": 4096, "rope_theta": 150000, "rope_scaling_factor": 32.0,
        "rope_ntk_alpha": 1, "rope_ntk_beta": 32,
    });
    let original = Scene::model(config, &tensors);
    let scored = || Evaluation::new(Text::new(TEXT)).windows(1).run(&checkpoint, &original.open()?);
    assert_eq!(scored().unwrap().kl, 0.0);
    let restored = microscale::TransformersModel::new(original.open().unwrap()).unwrap();
    for name in names_of(&checkpoint) {
        assert_eq!(restored.array_as::<f32>(&name).unwrap(), checkpoint.array(&name).unwrap());
    }

    original.edit_config("num_key_value_heads", json!(1));
    assert_fails(scored(), &["attn.qkv.", "6 heads of 16"]);
}

#[test]
fn a_vocabulary_of_many_parts_is_scored_whole() {
    let scene = Scene::copy_of(LLAMA);
    let mut tensors = raws_of(&scene.source);
    let embedding = tensors.iter_mut().find(|tensor| tensor.name.contains("embed")).unwrap();
    (embedding.shape[0], embedding.bytes) = (8 * 288, embedding.bytes.repeat(8));
    let usual = score(&scene, "the sourcé").unwrap();
    scene.write("model.safetensors", file_of(&tensors));
    scene.edit_config("vocab_size", json!(8 * 288));
    // Each token shares its probability with seven copies.
    assert!((score(&scene, "the sourcé").unwrap().ppl / usual.ppl - 8.0).abs() < 1e-4);
}

#[test]
fn inputs_that_cannot_be_rounded_as_declared_are_refused_by_name() {
    let scene = Scene::copy_of("fixtures/layouts/ct-mxfp4/model");
    let mut quantization = config_of(&scene.source)["quantization_config"].take();
    quantization["config_groups"]["group_0"]["input_activations"] =
        json!({"type": "int", "num_bits": 8});
    scene.edit_config("quantization_config", quantization);
    let evaluation = Evaluation::new(Text::new(TEXT));
    assert_fails(
        evaluation.run(&Checkpoint::open(LLAMA).unwrap(), &scene.open().unwrap()),
        &["q_proj", "int8"],
    );
}

#[test]
fn formats_score_in_memory_as_their_checkpoints_do() {
    let evaluation = Evaluation::new(Text::new(TEXT)).windows(2).window_len(160);
    for model in ["llama", "granitemoe", "gpt_oss"] {
        let scene = with_tokenizer(model);
        let source = scene.open().unwrap();
        let found = evaluation.run_formats(&source, &[Format::MXFP4, Format::NVFP4]).unwrap();
        assert!(scene.neighbours().is_empty());
        for entry in found {
            let path = scene.path(&entry.format.to_string());
            let report = scene.quantize_to(&path, entry.format).unwrap();
            let score = evaluation.run(&source, &Checkpoint::open(path).unwrap()).unwrap();
            assert_eq!(entry.output_bytes, report.output_bytes);
            // compressed-tensors stores the reciprocal of NVFP4's factor.
            assert!(
                (entry.score.kl / score.kl - 1.0).abs() < 1e-5,
                "{model}: {entry:?}, {score:?}"
            );
        }
    }
}

#[test]
#[cfg(feature = "cli")]
fn several_sizes_are_written_in_one_run_and_scored_in_one_table() {
    let scene = Scene::copy_of(LLAMA);
    let quantize = |out: &str| {
        run(microscale().args(["quantize", "--bits=5,7"]).arg(&scene.source).arg(scene.path(out)))
    };
    assert!(quantize("one.gguf").1.contains("{bits}") && quantize("{bits}.gguf").0 == 0);
    std::fs::remove_file(scene.path("5.gguf")).unwrap();
    let mut resumed = microscale();
    resumed.args(["quantize", "--bits=5,7", "--resume"]).arg(&scene.source);
    let (status, text) = run(resumed.arg(scene.path("{bits}.gguf")));
    assert!(status == 0 && text.contains("7.gguf exists"), "{text}");
    let eval = |flags: &[&str]| {
        let mut command = microscale();
        command
            .args(["eval", "--text=fixtures/text.txt", "--windows=2"])
            .args(flags)
            .arg(&scene.source);
        run(command.args(["5.gguf", "7.gguf"].map(|name| scene.path(name))))
    };
    let scores: Value = serde_json::from_str(&eval(&["--json"]).1).unwrap();
    for (row, name) in scores["candidates"].as_array().unwrap().iter().zip(["5.gguf", "7.gguf"]) {
        let alone = score(&scene, name).unwrap();
        assert!(
            row["kl"] == alone.kl && row["kl_p99"] == alone.kl_p99 && alone.kl_p99 > 2.0 * alone.kl
        );
        assert_eq!(row["bytes"], scene.path(name).metadata().unwrap().len());
    }
    let (status, table) = eval(&["--max-kl=1e-9"]);
    assert!(status == 1 && table.contains("99% KL") && table.contains("7.gguf"), "{table}");
}

#[test]
fn formats_with_rounded_inputs_score_as_their_checkpoints_do() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(Recipe::new(Format::MXFP4).activations(Activations::Dynamic)).unwrap();
    let (source, evaluation) = (scene.open().unwrap(), Evaluation::new(Text::new(TEXT)).windows(1));
    let formats = [Format::MXFP4, Format::NVFP4];
    let [dense, dynamic] = [Activations::Dense, Activations::Dynamic].map(|inputs| {
        evaluation.clone().activations(inputs).run_formats(&source, &formats).unwrap()
    });
    assert_eq!(dynamic[0].score, evaluation.run(&source, &scene.output()).unwrap());
    assert!(dynamic[1].score.kl > 1.3 * dense[1].score.kl);
}
