//! Merging LoRAs. The Python tests hold every kind against PEFT.

use std::fs;

use microscale::{Checkpoint, DenseType, Format, Plan, Quantizer, Result, WarningCode};
use serde_json::{Value, json};

use crate::support::*;

const ADAPTER: &str = "fixtures/lora/adapter";
const QUERY: &str = "model.layers.0.self_attn.q_proj";

fn factor(module: &str, letter: char, shape: &[usize]) -> Raw {
    dense(&format!("base_model.model.{module}.lora_{letter}.weight"), shape)
}

fn adapter(rank: usize, tensors: &[Raw]) -> Scene {
    let scene = Scene::empty();
    let settings = json!({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank});
    scene.write("adapter_config.json", settings.to_string());
    scene.write("adapter_model.safetensors", file_of(tensors));
    scene
}

fn changed(key: &str, value: Value) -> Scene {
    let scene = Scene::copy_of(ADAPTER);
    let text = fs::read(scene.source.join("adapter_config.json")).unwrap();
    let mut settings: Value = serde_json::from_slice(&text).unwrap();
    settings[key] = value;
    scene.write("adapter_config.json", settings.to_string());
    scene
}

fn tuned_llama(adapter: &Scene) -> Result<Checkpoint> {
    Checkpoint::open(LLAMA)?.with_adapter(&adapter.source)
}

#[test]
fn what_is_quantized_is_pefts_merge_in_f32() {
    let scene = Scene::copy_of(ADAPTER);
    Plan::quantize(&tuned_llama(&scene).unwrap(), &scene.out, Format::MXFP4)
        .unwrap()
        .run()
        .unwrap();
    let by_peft = Checkpoint::open("fixtures/lora/merged.safetensors").unwrap();
    let quantizer = Quantizer::new(Format::MXFP4).scale_rule(microscale::ScaleRule::Even);
    for name in names_of(&by_peft) {
        let expected = quantizer.quantize(&by_peft.array(&name).unwrap()).unwrap();
        assert!(scene.output().tensor(&name).unwrap() == expected);
    }
    assert!(contents(&scene.out).keys().all(|name| !name.contains("adapter")));
}

#[test]
fn a_tensor_of_many_windows_is_the_same_sum_on_any_threads() {
    let base = Scene::file(file_of(&[dense("p.weight", &[1100, 1003])]));
    let factors = [factor("p", 'A', &[5, 1003]), factor("p", 'B', &[1100, 5])];
    let scene = adapter(5, &factors);
    let tuned = base.open().unwrap().with_adapter(&scene.source).unwrap();
    let [one, three] = [1, 3].map(|threads| {
        let path = scene.path(&format!("{threads}.safetensors"));
        on_threads(threads, || Plan::dequantize(&tuned, &path, Some(DenseType::F32))?.run())
            .unwrap();
        Checkpoint::open(path).unwrap().array("p.weight").unwrap()
    });
    assert!(one == three);

    let stored = scene.open().unwrap();
    let [down, up] = factors.map(|own| {
        stored
            .array_as::<f64>(&own.name)
            .unwrap()
            .into_dimensionality::<microscale::ndarray::Ix2>()
            .unwrap()
    });
    let expected = base.open().unwrap().array_as::<f64>("p.weight").unwrap() + 2.0 * up.dot(&down);
    assert!(
        one.iter()
            .zip(&expected)
            .all(|(&found, expected)| (f64::from(found) - expected).abs() < 2e-3)
    );
}

#[test]
fn gguf_permutes_the_rows_of_the_sum() {
    let scene = Scene::copy_of(ADAPTER);
    let tuned = tuned_llama(&scene).unwrap();
    Plan::dequantize(&tuned, &scene.out, Some(DenseType::F32)).unwrap().run().unwrap();
    let [direct, in_two_steps] =
        [("a.gguf", tuned), ("b.gguf", scene.output())].map(|(name, source)| {
            Plan::quantize(&source, scene.path(name), Format::MXFP4).unwrap().run().unwrap();
            Checkpoint::open(scene.path(name)).unwrap().tensor("blk.0.attn_q.weight").unwrap()
        });
    assert!(direct == in_two_steps);
}

#[test]
fn an_adapters_tokenizer_takes_the_place_of_the_bases() {
    let scene = Scene::copy_of(ADAPTER);
    let own = fs::read_to_string(format!("{LLAMA}/tokenizer.json")).unwrap() + "\n\n";
    scene.write("tokenizer.json", &own);
    scene.write("chat_template.jinja", "{{ messages }}");
    Plan::quantize(&tuned_llama(&scene).unwrap(), &scene.out, Format::MXFP4)
        .unwrap()
        .run()
        .unwrap();
    let out = contents(&scene.out);
    assert!(out["tokenizer.json"] == own.as_bytes() && out.contains_key("chat_template.jinja"));
}

#[test]
fn generation_also_stops_at_the_end_token_of_an_adapters_tokenizer() {
    let base = Scene::copy_of(LLAMA);
    let scene = Scene::copy_of(ADAPTER);
    base.write("generation_config.json", r#"{"eos_token_id": 0}"#);
    scene.write("tokenizer.json", r#"{"added_tokens": [{"id": 7, "content": "<end>"}]}"#);
    scene.write("tokenizer_config.json", r#"{"eos_token": "<end>"}"#);
    let tuned = base.open().unwrap().with_adapter(&scene.source).unwrap();
    Plan::quantize(&tuned, &scene.out, Format::MXFP4).unwrap().run().unwrap();
    let written = &contents(&scene.out)["generation_config.json"];
    assert_eq!(serde_json::from_slice::<Value>(written).unwrap(), json!({"eos_token_id": [7, 0]}));
}

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    let pair = |module, inputs| [factor(module, 'A', &[2, inputs]), factor(module, 'B', &[64, 2])];
    let magnitudes = dense(&format!("{QUERY}.lora_magnitude_vector"), &[64]);
    for (scene, words) in [
        (adapter(2, &pair(QUERY, 32)), &[QUERY, "32 inputs"][..]),
        (adapter(2, &pair("model.layers.9.mlp.up_proj", 64)), &["layers.9", "not in the base"]),
        (adapter(3, &pair(QUERY, 64)), &[QUERY, "rank 2", "says 3"]),
        (adapter(2, &pair(QUERY, 64)[..1]), &[QUERY, "only one"]),
        (adapter(2, &[magnitudes]), &["lora_magnitude_vector", "merge_and_unload"]),
        (adapter(2, &[]), &["no tensors"]),
        (changed("use_dora", json!(true)), &["adapter_config.json", "DoRA"]),
        (changed("a_later_idea", json!(true)), &["a_later_idea"]),
        (changed("lora_alpha", json!("6")), &["lora_alpha"]),
        (changed("rank_pattern", json!({"(": 1})), &["rank_pattern"]),
        (Scene::copy_of(LLAMA), &["no adapter"]),
    ] {
        assert_fails(tuned_llama(&scene), words);
    }
}

#[test]
fn what_would_lose_an_adapter_or_its_licence_gets_a_warning() {
    let scene = Scene::copy_of(ADAPTER);
    let codes = |source: Checkpoint| {
        Plan::quantize(&source, &scene.out, Format::MXFP4).unwrap().report().warning_codes.clone()
    };
    assert_eq!(codes(tuned_llama(&scene).unwrap()), []);
    let packed = Checkpoint::open("fixtures/layouts/ct-mxfp4/model").unwrap();
    let pair = adapter(2, &[factor(QUERY, 'A', &[2, 64]), factor(QUERY, 'B', &[64, 2])]);
    assert!(codes(packed.with_adapter(&pair.source).unwrap()).contains(&WarningCode::UpdateLost));
    let factors = Checkpoint::open(scene.source.join("adapter_model.safetensors")).unwrap();
    assert_eq!(codes(factors), [WarningCode::UnmergedAdapter]);
    scene.write("README.md", "---\nlicense: mit\n---\n");
    assert_eq!(codes(tuned_llama(&scene).unwrap()), [WarningCode::LicenseDiffers]);
}

#[test]
fn a_training_run_without_a_model_names_its_last_save() {
    let scene = Scene::empty();
    for step in [900, 1000] {
        scene.write(&format!("checkpoint-{step}/config.json"), "{}");
    }
    assert_fails(scene.open(), &["`checkpoint-1000`"]);
}

#[test]
fn an_adapter_alone_is_no_model() {
    assert_fails(Scene::copy_of(ADAPTER).quantize(Format::MXFP4), &["adapter", "base"]);
}

#[cfg(feature = "cli")]
#[test]
fn the_command_finds_an_adapters_base_or_says_how_to_give_it() {
    let scene = changed("base_model_name_or_path", json!("/no/such/base"));
    let quantize = |source: &std::path::Path| {
        let mut command = microscale();
        command.arg("quantize").arg(source);
        command
    };
    let (status, text) = run(quantize(&scene.source).arg(&scene.out));
    assert!(status == 1 && text.contains("/no/such/base") && text.contains("adapter"), "{text}");

    assert_eq!(
        run(quantize(LLAMA.as_ref()).arg(&scene.out).arg("--adapter").arg(&scene.source)).0,
        0
    );
    assert_eq!(run(quantize(ADAPTER.as_ref()).arg(scene.path("found"))).0, 0);
    assert!(contents(&scene.path("found")) == contents(&scene.out));

    let merged = scene.path("merged");
    assert_eq!(
        run(microscale().args(["dequantize", "--adapter", ADAPTER, LLAMA]).arg(&merged)).0,
        0
    );
    assert_eq!(run(microscale().args(["dequantize", ADAPTER]).arg(scene.path("alone"))).0, 0);
    assert!(contents(&merged) == contents(&scene.path("alone")));
}
