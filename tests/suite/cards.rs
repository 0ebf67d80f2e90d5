//! What an output says of where it comes from.

use std::fs;
use std::path::Path;

use microscale::{Checkpoint, Format, IfExists, Plan, Recipe, Target, WarningCode};
use serde_json::json;

use crate::support::*;

const CARD: &str = "---
license: other
license_name: 'some: terms'
tags:
- text  # a remark
base_model:
- org/older
---

# Tiny
";

/// The tiny Llama, where `huggingface_hub` would keep `org/tiny`.
fn cached() -> Scene {
    let mut scene = Scene::empty();
    scene.source.push("models--org--tiny/snapshots/0123");
    contents(LLAMA.as_ref()).into_iter().for_each(|(name, bytes)| scene.write(&name, bytes));
    scene.write("README.md", CARD);
    scene
}

fn card_of(folder: &Path) -> String {
    fs::read_to_string(folder.join("README.md")).unwrap()
}

#[test]
fn a_card_names_its_base_and_recipe_and_keeps_the_rest() {
    let scene = cached();
    scene.write("LICENSE", "terms");
    scene.quantize(Recipe::new(Format::MXFP4).keep("*.down_proj")).unwrap();
    let card = card_of(&scene.out);
    let (front, body) = card.split_once("\n---\n").unwrap();
    let expected = json!({
    "license": "other", "license_name": "some: terms", "tags": ["text", "compressed-tensors"],
    "base_model": "org/tiny", "base_model_relation": "quantized",
    });
    assert_eq!(serde_saphyr::from_str::<serde_json::Value>(front).unwrap(), expected);
    for words in [env!("CARGO_PKG_VERSION"), "mxfp4", "*.down_proj", "\n# Tiny\n"] {
        assert!(body.contains(words), "{body}");
    }
    assert_eq!(contents(&scene.out)["LICENSE"], b"terms");
}

#[test]
fn nothing_that_a_trainer_wrote_keeps_its_paths() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("README.md", "---\nbase_model: /home/me/base\n---\nTuned from /home/me/base.\n");
    scene.write("training_args.bin", "/home/me/run");
    assert_eq!(scene.quantize(Format::MXFP4).unwrap().skipped_files, ["training_args.bin"]);
    let card = card_of(&scene.out);
    assert!(
        card.contains("Tuned from") && !card.contains("/home") && !card.contains("base_model:")
    );
}

#[test]
fn line_ends_and_a_byte_order_mark_change_nothing() {
    let scene = cached();
    scene.quantize(Format::MXFP4).unwrap();
    scene.write("README.md", format!("\u{feff}{}", CARD.replace('\n', "\r\n")));
    scene.quantize_to(scene.path("again"), Format::MXFP4).unwrap();
    assert_eq!(card_of(&scene.path("again")), card_of(&scene.out));
}

#[test]
fn a_gguf_says_the_same_and_hands_it_on() {
    let scene = cached();
    let name = "tiny.gguf";
    scene.quantize_to(scene.path(name), Format::MXFP4).unwrap();
    let gguf = Checkpoint::open(scene.path(name)).unwrap();
    let text = String::from_utf8_lossy(&fs::read(scene.path(name)).unwrap()).into_owned();
    for (key, value) in [
        ("general.license.name", "some: terms"),
        ("general.base_model.0.repo_url", "https://huggingface.co/org/tiny"),
        ("general.quantized_by", "microscale"),
        ("general.quantization_recipe", "73% mxfp4, 27% q8_0"),
    ] {
        // A type and a length lie between them.
        assert!(text.split_once(key).unwrap().1[12..].starts_with(value), "{key}");
    }
    Plan::dequantize_to_transformers(&gguf, &scene.out, None).unwrap().run().unwrap();
    let card = card_of(&scene.out);
    assert!(card.contains("base_model: org/tiny") && card.contains("\"some: terms\""), "{card}");
}

#[test]
fn a_second_conversion_leaves_one_section() {
    let scene = cached();
    scene.quantize(Format::MXFP8_E4M3).unwrap();
    Plan::quantize(&scene.output(), scene.path("again"), Format::MXFP4).unwrap().run().unwrap();
    let card = card_of(&scene.path("again"));
    assert_eq!([card.matches("## Quantization").count(), card.matches("org/tiny").count()], [1, 1]);
}

#[test]
fn no_local_path_gets_into_an_output() {
    let scene = Scene::copy_of(LLAMA);
    let local = scene.source.to_str().unwrap();
    scene.edit_config("_name_or_path", json!(local));
    scene.write(
        "tokenizer_config.json",
        json!({"tokenizer_file": format!("{local}/tokenizer.json")}).to_string(),
    );
    scene.write("README.md", format!("---\nbase_model: {local}\n---\n"));
    let adapter = std::path::absolute("fixtures/lora/adapter").unwrap();
    let tuned = scene.open().unwrap().with_adapter(&adapter).unwrap();
    fs::create_dir(&scene.out).unwrap();
    for name in ["folder", "file.gguf", "file.safetensors"] {
        Plan::quantize(&tuned, scene.out.join(name), Format::MXFP4).unwrap().run().unwrap();
    }
    for (name, bytes) in contents(&scene.out) {
        let text = String::from_utf8_lossy(&bytes);
        assert!(!text.contains("the sourc") && !text.contains("fixtures/"), "{name}");
    }
    assert!(card_of(&scene.out.join("folder")).contains("base_model_relation: finetune"));
}

#[test]
fn a_pattern_stays_text() {
    let scene = cached();
    scene.quantize(Recipe::new(Format::MXFP4).keep("{*.down_proj,\n<script>}")).unwrap();
    let card = card_of(&scene.out);
    assert!(card.lines().find(|line| line.contains("<script>")).unwrap().starts_with("    "));
}

/// The card of an output whose source has this one.
fn rewritten(card: impl AsRef<[u8]>) -> String {
    let scene = Scene::copy_of(LLAMA);
    scene.write("README.md", card);
    scene.quantize(Format::MXFP4).unwrap();
    card_of(&scene.out)
}

#[test]
fn metadata_is_read_as_yaml() {
    let scene = Scene::copy_of(LLAMA);
    let front = "license: ~\nbase_model: null\nlicense_link: >-\n  https://example.org/terms\nlanguage: [no]";
    scene.write("README.md", format!("---\n{front}\n---\n"));
    scene.quantize_to(scene.path("a.gguf"), Format::MXFP4).unwrap();
    let gguf = Checkpoint::open(scene.path("a.gguf")).unwrap();
    Plan::dequantize_to_transformers(&gguf, &scene.out, None).unwrap().run().unwrap();
    let card = card_of(&scene.out);
    assert!(card.contains("license_link: https://example.org/terms\n"), "{card}");
    assert!(!card.contains("license:") && !card.contains("base_model:"), "{card}");
    assert!(!rewritten(format!("---\n{front}\n---\n")).contains("false"));
}

#[test]
fn paths_leave_a_card_and_links_stay() {
    let links = "[a](https://example.org/home/me/base) https://example.org/runs/v1/base/LICENSE";
    for path in ["/home/me/base", "/cluster/me/base", "runs/v1/base", r"C:\Users\me\my base"] {
        let front = format!("base_model: '{path}'\ntags: ['base_model:adapter:{path}']");
        let body = format!("Of [{path}](https://huggingface.co/{path}), on `/mnt/me/a.jsonl`.");
        let card = rewritten(format!("---\n{front}\n---\n{body}\n{links}\n"));
        assert!(card.ends_with(&format!("Of local-path, on `local-path`.\n{links}\n")), "{card}");
        assert!(!card.split_once(links).unwrap().0.contains(path), "{card}");
    }
    let card = rewritten("---\nbase_model: https://example.org/a\n---\n[a](https://example.org/a)");
    assert!(card.ends_with("[a](https://example.org/a)\n"), "{card}");
}

#[test]
fn a_malformed_card_keeps_its_text_and_not_its_paths() {
    let card = "---\nlicense: mit\nbase_model: /home/me/base\n---\nA café.";
    let utf16 = [0xFEFF].into_iter().chain(card.encode_utf16()).flat_map(u16::to_le_bytes);
    let latin1 = card.chars().map(|c| c as u8);
    for bytes in [utf16.collect(), latin1.collect(), card.replace("mit", "mit\n[").into_bytes()] {
        let card = rewritten(bytes);
        assert!(card.contains("license: mit") && card.contains("A caf"), "{card}");
        assert!(!card.contains("/home"), "{card}");
    }
    let scene = cached();
    scene.write("README.md", b"caf\xe9");
    assert!(
        scene.quantize(Format::MXFP4).unwrap().warning_codes.contains(&WarningCode::CardNotUtf8)
    );
}

#[test]
fn a_config_loses_its_paths_and_keeps_its_labels() {
    let scene = Scene::copy_of(LLAMA);
    scene.edit_config("teachers", json!([{"at": "/scratch/me/teacher"}]));
    scene.edit_config("id2label", json!({"0": "/m/09x0r"}));
    scene.quantize(Format::MXFP4).unwrap();
    let config = config_of(&scene.out);
    assert_eq!(
        [&config["teachers"][0]["at"], &config["id2label"]["0"]],
        ["local-path", "/m/09x0r"]
    );
}

#[test]
fn our_own_card_is_replaced_with_the_weights() {
    let scene = cached();
    scene.quantize(Format::MXFP4).unwrap();
    scene.quantize_to(Target::new(&scene.out).if_exists(IfExists::Replace), Format::NVFP4).unwrap();
    assert!(card_of(&scene.out).contains("nvfp4") && !card_of(&scene.out).contains("mxfp4"));
}
