//! Merging LoRAs. The Python tests hold every kind against PEFT.

use std::fs;

use microscale::half::bf16;
use microscale::{Checkpoint, DenseType, Format, Plan, Quantizer, Recipe, Result, WarningCode};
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
    let [down, up] = factors.map(|entry| {
        stored
            .array_as::<f64>(&entry.name)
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
    let entry = fs::read_to_string(format!("{LLAMA}/tokenizer.json")).unwrap() + "\n\n";
    scene.write("tokenizer.json", &entry);
    scene.write("chat_template.jinja", "{{ messages }}");
    Plan::quantize(&tuned_llama(&scene).unwrap(), &scene.out, Format::MXFP4)
        .unwrap()
        .run()
        .unwrap();
    let out = contents(&scene.out);
    assert!(out["tokenizer.json"] == entry.as_bytes() && out.contains_key("chat_template.jinja"));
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
fn quantizing_is_refused_where_it_would_lose_an_adapter() {
    let scene = adapter(2, &[factor(QUERY, 'A', &[2, 64]), factor(QUERY, 'B', &[64, 2])]);
    let tuned = |base| Checkpoint::open(base).unwrap().with_adapter(&scene.source).unwrap();
    let packed = tuned("fixtures/layouts/ct-mxfp4/model");
    for format in [Format::MXFP4, Format::MXFP8_E4M3] {
        assert_fails(Plan::quantize(&packed, &scene.out, format), &[QUERY, "undo most"]);
    }
    let keeping = Recipe::new(Format::MXFP4).keep(QUERY);
    Plan::quantize(&packed, &scene.out, keeping).unwrap().run().unwrap();
    let name = format!("{QUERY}.weight");
    assert!(
        scene.output().array_as::<bf16>(&name).unwrap() == packed.array_as::<bf16>(&name).unwrap()
    );
    assert!(
        Plan::quantize(
            &tuned("fixtures/layouts/ct-mxfp8/model"),
            scene.path("coarser"),
            Format::MXFP4
        )
        .is_ok()
    );

    let factors = Checkpoint::open(scene.source.join("adapter_model.safetensors")).unwrap();
    assert_fails(
        Plan::quantize(&factors, scene.path("factors"), Format::MXFP4),
        &["factor of a LoRA"],
    );
}

#[test]
fn an_adapters_own_licence_is_on_the_card() {
    let scene = Scene::copy_of(ADAPTER);
    scene.write("README.md", "---\nlicense: cc-by-nc-4.0\n---\n");
    let tuned = tuned_llama(&scene).unwrap();
    let report = Plan::quantize(&tuned, &scene.out, Format::MXFP4).unwrap().run().unwrap();
    assert_eq!(report.warning_codes, [WarningCode::LicenseDiffers]);
    assert!(fs::read_to_string(scene.out.join("README.md")).unwrap().contains("cc-by-nc-4.0"));
}

#[test]
fn an_adapter_is_merged_once() {
    let scene = Scene::copy_of(ADAPTER);
    let again = tuned_llama(&scene).unwrap().with_adapter(scene.source.join("."));
    assert_fails(again, &["merged already"]);
}

#[test]
fn an_adapter_in_the_models_folder_is_merged_on_request_or_stays_beside_it() {
    let scene = Scene::copy_of(LLAMA);
    for (name, bytes) in contents(ADAPTER.as_ref()) {
        scene.write(&name, bytes);
    }
    let source = scene.open().unwrap();
    let words = ["holds an adapter"];
    assert_fails(Plan::quantize(&source, scene.path("out.gguf"), Format::MXFP4), &words);
    assert_fails(source.clone().with_adapter(ADAPTER), &words);
    #[cfg(feature = "model")]
    {
        let calibration = microscale::model::Calibration::self_sampled(0);
        let recipe = Recipe::new(Format::MXFP4).calibration(calibration);
        assert_fails(Plan::quantize(&source, &scene.out, recipe), &words);
    }
    assert_fails(scene.quantize(Format::MXFP4), &words);
    Plan::dequantize(&source, &scene.out, None).unwrap().run().unwrap();
    assert!(scene.out.join("adapter_model.safetensors").exists());
    let merged = source.with_adapter(&scene.source).unwrap();
    assert!(Plan::quantize(&merged, scene.path("out.gguf"), Format::MXFP4).is_ok());
}

#[test]
fn the_last_chat_template_is_the_outputs_only_one() {
    let file = ("chat_template.jinja", "tuned words".to_owned());
    let setting = ("tokenizer_config.json", json!({"chat_template": "tuned words"}).to_string());
    for (name, text) in [file, setting] {
        let (base, scene) = (Scene::copy_of(LLAMA), Scene::copy_of(ADAPTER));
        base.write("chat_template.jinja", "base words");
        base.write("additional_chat_templates/tool_use.jinja", "base words");
        base.write("tokenizer_config.json", json!({"chat_template": "base words"}).to_string());
        scene.write(name, text);
        let tuned = base.open().unwrap().with_adapter(&scene.source).unwrap();
        for out in [scene.out.clone(), scene.out.join("model.gguf")] {
            Plan::quantize(&tuned, out, Format::MXFP4).unwrap().run().unwrap();
        }
        let having = |words| {
            let files = contents(&scene.out).into_iter();
            files
                .filter(|(_, bytes)| String::from_utf8_lossy(bytes).contains(words))
                .map(|(name, _)| name)
                .collect::<Vec<_>>()
        };
        assert!(having("base words").is_empty());
        assert!(having("tuned words").len() == 2 && having("tuned words").contains(&name.into()));
    }
}

#[test]
fn the_first_pattern_that_matches_gives_the_rank() {
    let pair = [factor(QUERY, 'A', &[2, 64]), factor(QUERY, 'B', &[64, 2])];
    let scene = adapter(2, &pair);
    for (patterns, fits) in [
        (json!({"q_proj": 2, QUERY: 3}), true),
        (json!({QUERY: 3, "q_proj": 2}), false),
        (json!({"._pro[j]": 2, "q_proj": 3}), true),
        (json!({"proj": 3, "^q_proj": 3, r"^model\.layers\.0\.self_attn\.q_proj$": 2}), true),
    ] {
        let settings =
            json!({"peft_type": "LORA", "r": 5, "lora_alpha": 1, "rank_pattern": patterns});
        scene.write("adapter_config.json", settings.to_string());
        assert_eq!(tuned_llama(&scene).is_ok(), fits, "{patterns}");
    }
}

#[test]
fn a_layers_class_says_which_way_round_it_is() {
    let query =
        |scene: &Scene| tuned_llama(scene).unwrap().array(&format!("{QUERY}.weight")).unwrap();
    assert!(query(&changed("fan_in_fan_out", json!(true))) == query(&Scene::copy_of(ADAPTER)));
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
