//! Target sizes, and the recipes that they come to.

use std::fs;
use std::path::Path;

use microscale::{
    Activations, Encoding, Format, GgmlFormat, Layout, Plan, Recipe, Report, Target, WarningCode,
};
use serde_json::json;

use crate::support::*;

fn within(bytes: u64) -> Recipe {
    Recipe::new(Format::MXFP4).target_size(bytes)
}

fn planned(scene: &Scene, target: impl Into<Target>, recipe: Recipe) -> Report {
    Plan::quantize(&scene.open().unwrap(), target, recipe).unwrap().report().clone()
}

/// The size that the refusal of a smaller one names.
fn smallest(scene: &Scene, target: &Target) -> u64 {
    let message = scene.quantize_to(target.clone(), within(1)).unwrap_err().to_string();
    message.split_once("takes ").unwrap().1.split_once(' ').unwrap().0.parse().unwrap()
}

fn bytes_at(path: &Path) -> u64 {
    match path.is_dir() {
        true => contents(path).values().map(|bytes| bytes.len() as u64).sum(),
        false => path.metadata().unwrap().len(),
    }
}

fn format_of(report: &Report, end: &str) -> Option<Encoding> {
    report.tensors.iter().find(|tensor| tensor.name.ends_with(end)).unwrap().encoding
}

#[test]
fn all_files_fit_and_fill_the_size_in_every_layout() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("notes/README.md", [b'x'; 5000]);
    for (name, layout) in [
        ("packed", Layout::COMPRESSED_TENSORS),
        ("mlx", Layout::MLX),
        ("a.gguf", Layout::GGUF),
        ("native", Layout::NATIVE),
    ] {
        let shard_size = if layout == Layout::GGUF { u64::MAX } else { 20_000 };
        let target = |name| Target::new(scene.path(name)).layout(layout).max_shard_size(shard_size);
        let least = smallest(&scene, &target(name));
        assert_fails(scene.quantize_to(target(name), within(least - 1)), &["smallest possible"]);
        assert_eq!(planned(&scene, target(name), within(least)).total_bytes, least);

        let size = least + 15_000;
        let report = scene.quantize_to(target(name), within(size)).unwrap();
        assert_eq!(report.total_bytes, bytes_at(&scene.path(name)));
        assert!((size - size / 50..=size).contains(&report.total_bytes), "{report}");
        let mut left_out = report.warnings.iter().filter(|warning| warning.contains("left out"));
        assert!(left_out.all(|warning| warning.starts_with("SGLang")), "{report}");
        let holds_embeddings = layout != Layout::COMPRESSED_TENSORS;
        assert_eq!(format_of(&report, "embed_tokens.weight").is_some(), holds_embeddings);
    }
}

#[test]
fn a_size_with_room_for_the_widest_format_gets_it() {
    let scene = Scene::copy_of(LLAMA);
    let uniform = planned(&scene, &scene.out, Format::MXFP8_E4M3.into());
    // The card tells of a size in more words.
    let exact = planned(&scene, &scene.out, within(uniform.total_bytes + 50));
    assert_eq!(json!(exact.tensors), json!(uniform.tensors));

    let roomy = planned(&scene, scene.path("a.gguf"), within(1 << 40));
    assert_eq!(format_of(&roomy, UP), Some(GgmlFormat::Q8_0.into()));
    assert_eq!(format_of(&roomy, "embed_tokens.weight"), None);
    assert!(roomy.warning_codes.contains(&WarningCode::RoomLeft));
}

#[test]
fn patterns_bind_and_the_format_is_the_narrowest() {
    let scene = Scene::copy_of(LLAMA);
    let recipe = Recipe::new(Format::NVFP4).keep("*.0.*.q_proj").set("*.v_proj", Format::MXFP4);
    let recipe = recipe.set("*.0.*.v_proj", Format::MXFP6_E2M3).keep("*.0.*.k_proj");
    let plain = planned(&scene, &scene.out, recipe.clone());
    let report = planned(&scene, &scene.out, recipe.target_size(plain.total_bytes + 8000));
    for (tensor, before) in report.tensors.iter().zip(&plain.tensors) {
        let is_bound =
            ["q_proj", "k_proj", "v_proj"].iter().any(|entry| tensor.name.contains(entry));
        match is_bound {
            true => assert_eq!(tensor.format, before.format, "{}", tensor.name),
            false => assert_ne!(tensor.format, Some(Format::MXFP4), "{}", tensor.name),
        }
    }
    assert!(report.total_bytes > plain.total_bytes + 4000);
}

#[test]
fn a_mix_runs_in_every_engine_that_its_narrowest_format_runs_in() {
    let copy = |model| Scene::copy_of(format!("fixtures/models/{model}"));
    let sentence_model = copy("qwen3_moe");
    sentence_model.write("modules.json", "[]");
    let others = ["llama", "mistral", "qwen3_moe", "granitemoe", "gpt_oss"].map(copy);
    for scene in others.into_iter().chain([sentence_model]) {
        for activations in [Activations::Dense, Activations::Dynamic] {
            let target = Target::new(&scene.out).layout(Layout::COMPRESSED_TENSORS);
            let recipe = Recipe::new(Format::MXFP4).activations(activations);
            let mut plain = planned(&scene, target.clone(), recipe.clone());
            let mixed = planned(&scene, target, recipe.target_size(plain.total_bytes * 5 / 4));
            plain.loaded_by.retain(|engine| engine != "SGLang");
            assert_eq!(mixed.loaded_by, plain.loaded_by, "{mixed}");
            assert!(mixed.output_bytes > plain.output_bytes, "{mixed}");
        }
    }
}

#[test]
fn room_goes_first_to_values_to_the_first_and_last_layers_and_to_outliers() {
    let name = |layer: usize, module: &str| format!("model.layers.{layer}.{module}.weight");
    let weight = |layer, module| {
        let mut values = random(&[64, 64], layer as u64);
        if (layer, module) == (4, "mlp.down_proj") {
            values[[5, 5]] = 8.0;
        }
        in_bf16(&name(layer, module), &values)
    };
    let modules = ["self_attn.o_proj", "self_attn.v_proj", "mlp.down_proj"];
    let tensors: Vec<_> =
        (0..8).flat_map(|layer| modules.map(|entry| weight(layer, entry))).collect();
    let scene = Scene::model(llama_config(), &tensors);
    let target = Target::new(&scene.out).layout(Layout::MLX);
    let size = smallest(&scene, &target) + 28_000;
    let report = planned(&scene, target, within(size));
    let is_wide =
        |layer, module| format_of(&report, &name(layer, module)) == Some(Format::MXFP8_E4M3.into());
    let values = (0..8).filter(|&layer| is_wide(layer, modules[1])).count();
    assert!(values >= 4 && is_wide(7, modules[2]) && is_wide(4, modules[2]), "{report}");
    assert!(
        !is_wide(5, modules[0]) && !is_wide(5, modules[2]) && is_wide(1, modules[2]),
        "{report}"
    );
}

#[test]
fn the_summary_has_a_letter_for_each_kind_and_layer() {
    let scene = Scene::copy_of(LLAMA);
    let recipe = Recipe::new(Format::MXINT8).keep("*.self_attn.*").keep("*.1.mlp.up_proj");
    let recipe = recipe.set("*.0.mlp.down_proj", Format::NVFP4).set("*embed*", Format::MXFP4);
    let expected = "
Mix        . = dense, I = mxint8, m = mxfp4, n = nvfp4
           layer                         0
           model.embed_tokens            mxfp4
           model.layers.*.mlp.down_proj  nI
           model.layers.*.mlp.gate_proj  II
           model.layers.*.mlp.up_proj    I.
";
    let summary = planned(&scene, &scene.out, recipe).to_string();
    assert!(summary.contains(expected), "{summary}");
}

#[test]
fn a_saved_recipe_gives_the_same_bytes_whatever_the_names() {
    let names = [r"a\b[1]", "{c,d}", "e*", "e?"].map(|entry| format!("{entry}.weight"));
    let odd = Scene::model(llama_config(), &names.map(|entry| dense(&entry, &[8, 32])));
    for scene in [odd, Scene::copy_of("fixtures/models/qwen2_moe")] {
        let target = |name| Target::new(scene.path(name)).layout(Layout::NATIVE);
        let source = scene.open().unwrap();
        let size = smallest(&scene, &target("first")) * 5 / 4;
        let plan = Plan::quantize(&source, target("first"), within(size)).unwrap();
        fs::write(scene.path("recipe"), plan.recipe().unwrap().to_json()).unwrap();
        assert!(plan.run().unwrap().to_string().contains("Mix"));
        scene.quantize_to(target("again"), Recipe::read(scene.path("recipe")).unwrap()).unwrap();
        assert!(contents(&scene.path("first")) == contents(&scene.path("again")));
    }
}

#[test]
fn a_recipe_file_is_read_in_order_or_refused_by_its_fault() {
    let scene = Scene::copy_of(LLAMA);
    let read = |text: &str| {
        fs::write(scene.path("r.json"), text).unwrap();
        Recipe::read(scene.path("r.json"))
    };
    let start = r#"{"version": 1, "format": "mxfp4", "#;
    let twice = r#""patterns": ["*.up_proj=keep", "*.mlp.*=nvfp4", "*.up_proj=mxint8"]}"#;
    let report = planned(&scene, &scene.out, read(&format!("\u{FEFF}{start}{twice}")).unwrap());
    assert_eq!(format_of(&report, UP), Some(Format::MXINT8.into()));

    let whole = r#"{"version":1,"format":"mxfp8-e4m3","scale_rule":"ceil","dtype":"f16","dynamic_activations":true,"weigh_tokens":true,"patterns":["a=b=keep"]}"#;
    assert_eq!(read(whole).unwrap().to_json().split_whitespace().collect::<String>(), whole);
    assert_fails(read(&format!(r#"{start}"patterns": ["a=mxfp5"]}}"#)), &["r.json", "mxfp5"]);
    assert_fails(read(&format!(r#"{start}"pattern": []}}"#)), &["r.json", "`pattern`"]);
    assert_fails(read(r#"{"version": 2, "format": "mxfp4"}"#), &["r.json", "version 2"]);
}
