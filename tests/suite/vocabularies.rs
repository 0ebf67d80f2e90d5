//! Each kind of tokenizer, as llama.cpp's keys. The sweep compares the tokens that it then gives.

use std::fs;

use base64::prelude::*;
use microscale::{Format, Plan, Result};
use serde_json::{Value, json};

use crate::gguf::*;
use crate::support::*;

const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

struct Written {
    file: Vec<u8>,
    warnings: String,
}

impl Written {
    fn of(scene: &Scene) -> Result<Self> {
        let warnings = scene.quantize_to(scene.path("a.gguf"), Format::MXFP4)?.warnings.join("\n");
        Ok(Self { file: fs::read(scene.path("a.gguf")).unwrap(), warnings })
    }

    fn is_on(&self, name: &str) -> bool {
        holds(&self.file, &key(&format!("tokenizer.ggml.{name}"), 7, &[1]))
    }

    fn starts_with(&self, tokens: &[(&str, i32)]) -> bool {
        let list = |name, ty: u32, items: Vec<u8>| {
            key(name, 9, &[&ty.to_le_bytes()[..], &288_u64.to_le_bytes(), &items].concat())
        };
        let texts = tokens.iter().flat_map(|(entry, _)| text(entry)).collect();
        let kinds = tokens.iter().flat_map(|(_, kind)| kind.to_le_bytes()).collect();
        holds(&self.file, &list("tokenizer.ggml.tokens", 8, texts))
            && holds(&self.file, &list("tokenizer.ggml.token_type", 5, kinds))
    }
}

fn edit_tokenizer(scene: &Scene, edit: impl FnOnce(&mut Value)) {
    let mut tokenizer =
        serde_json::from_slice(&fs::read(scene.source.join("tokenizer.json")).unwrap()).unwrap();
    edit(&mut tokenizer);
    scene.write("tokenizer.json", tokenizer.to_string());
}

/// The fixture's Llama, with this file in place of its `tokenizer.json`.
fn with_file(name: &str, bytes: impl AsRef<[u8]>) -> Scene {
    let scene = Scene::copy_of(LLAMA);
    fs::remove_file(scene.source.join("tokenizer.json")).unwrap();
    scene.write(name, bytes);
    scene
}

#[test]
fn a_way_to_split_words_gets_its_name_or_is_refused() {
    let bytes = |splits: bool| json!({"type": "ByteLevel", "use_regex": splits});
    let split = |behavior, invert| json!({"pattern": {"Regex": LLAMA_3}, "behavior": behavior, "invert": invert});
    let digits = |alone: bool| json!({"type": "Digits", "individual_digits": alone});
    for (steps, ignores_merges, name) in [
        (json!([digits(true), bytes(true)]), false, Some("smollm")),
        (json!([split("Isolated", false), bytes(false)]), true, Some("llama-bpe")),
        (json!([split("Removed", true), bytes(false)]), false, Some("dbrx")),
        (json!([split("Removed", false), bytes(false)]), false, None),
        (json!([split("Isolated", false), bytes(true)]), false, None),
        (json!([digits(false), bytes(true)]), false, None),
        (json!([bytes(false)]), false, None),
        (json!([{"type": "ByteLevel", "add_prefix_space": true}]), false, None),
    ] {
        let scene = Scene::copy_of(LLAMA);
        edit_tokenizer(&scene, |tokenizer| {
            tokenizer["pre_tokenizer"] = json!({"pretokenizers": steps});
            tokenizer["model"]["ignore_merges"] = ignores_merges.into();
        });
        let Some(name) = name else {
            assert_fails(Written::of(&scene).map(|_| &steps), &["known kind", "llama-bpe"]);
            continue;
        };
        assert!(holds(&written(&scene, Format::MXFP4), &key("tokenizer.ggml.pre", 8, &text(name))));
    }
}

fn pieces(normalizer: Value, pre_tokenizer: Value, added: &[Value]) -> Result<Written> {
    let vocabulary = json!({"<unk>": 0, "<0x0A>": 1, "<0xZZ>": 2, "▁": 3, "▁▁": 4});
    let model = json!({"vocab": vocabulary, "merges": ["▁ ▁"], "unk_token": "<unk>", "byte_fallback": true});
    let tokenizer = json!({"model": model, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "added_tokens": added});
    Written::of(&with_file("tokenizer.json", tokenizer.to_string()))
}

fn replacing(with: &str) -> Value {
    json!({"pattern": {"String": " "}, "content": with})
}

#[test]
fn pieces_keep_their_kinds_and_their_first_space() {
    let added = [("<0x0A>", 1, true), ("▁▁", 4, false), ("<x>", 5, false), ("<past>", 288, true)];
    let added =
        added.map(|(text, id, special)| json!({"id": id, "content": text, "special": special}));
    let plain = pieces(replacing("▁"), Value::Null, &added).unwrap();
    let tokens = [
        ("<unk>", 2),
        ("<0x0A>", 6),
        ("<0xZZ>", 1),
        ("▁", 1),
        ("▁▁", 1),
        ("<x>", 4),
        ("[PAD6]", 5),
    ];
    assert!(plain.starts_with(&tokens) && !plain.is_on("add_space_prefix"));
    assert!(pieces(replacing("_"), Value::Null, &[]).is_err());

    for (scheme, splits, warning) in [
        ("never", false, ""),
        ("never", true, "runs of spaces"),
        ("first", false, "the text right after"),
    ] {
        let metaspace = json!({"replacement": "▁", "prepend_scheme": scheme, "split": splits});
        let entry = pieces(Value::Null, metaspace, &[]).unwrap();
        assert_eq!(entry.is_on("add_space_prefix"), scheme == "first");
        assert_eq!(entry.warnings.contains("no way"), !warning.is_empty(), "{}", entry.warnings);
        assert!(entry.warnings.contains(warning));
    }
}

#[test]
fn white_space_after_special_tokens_is_stripped_as_for_phi_3_or_reported() {
    for (stripping, is_phi) in [(&["</s>", "<|end|>"][..], true), (&["<s>"], false)] {
        let token = |(text, id)| json!({"id": id, "content": text, "special": true, "rstrip": stripping.contains(&text)});
        let added: Vec<_> = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"]
            .into_iter()
            .zip(5..)
            .map(token)
            .collect();
        let entry = pieces(replacing("▁"), Value::Null, &added).unwrap();
        assert_eq!(holds(&entry.file, &key("general.name", 8, &text("Phi-3"))), is_phi);
        assert_eq!(entry.warnings.contains("white space"), !is_phi);
    }
}

#[test]
fn tekkens_bytes_become_printable_and_follow_its_special_tokens() {
    let bytes: [&[u8]; 6] = [b" ", b"a", &[0x7F], &[0xA0], &[0xAD], b" a"];
    let tekken = json!({
        "config": {"pattern": TEKKEN, "default_vocab_size": 8, "default_num_special_tokens": 2},
        "special_tokens": [{"token_str": "<s>"}],
        "vocab": bytes.map(|bytes| json!({"token_bytes": BASE64_STANDARD.encode(bytes)})),
    });
    let entry = Written::of(&with_file("tekken.json", tekken.to_string())).unwrap();
    let tokens = [
        ("<s>", 3),
        ("<SPECIAL_1>", 3),
        ("Ġ", 1),
        ("a", 1),
        ("ġ", 1),
        ("ł", 1),
        ("Ń", 1),
        ("Ġa", 1),
    ];
    assert!(
        entry.starts_with(&tokens)
            && entry.is_on("add_bos_token")
            && holds(&entry.file, &text("Ġ a"))
    );
    assert!(holds(&entry.file, &count("tokenizer.ggml.bos_token_id", 0)));
}

#[test]
fn sentencepieces_own_file_is_read_with_the_tokens_beside_it() {
    let field = |tag: u8, bytes: &[u8]| [&[tag << 3 | 2, bytes.len() as u8], bytes].concat();
    let piece = |(text, kind): (&str, u8)| {
        field(1, &[field(1, text.as_bytes()), vec![3 << 3, kind]].concat())
    };
    let pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("▁▁", 4)].map(piece).concat();
    // BPE, with bytes to fall back on; runs of spaces are kept.
    let settings = [field(2, &[3 << 3, 2, 0x98, 0x02, 1]), field(3, &[4 << 3, 0])].concat();
    let scene = with_file("tokenizer.model", [pieces, settings].concat());
    scene.write("added_tokens.json", r#"{"<old>": 4}"#);
    let described = json!({"added_tokens_decoder": {"5": {"content": "<new>", "special": true}}});
    scene.write("tokenizer_config.json", described.to_string());

    let entry = Written::of(&scene).unwrap();
    assert!(entry.starts_with(&[
        ("<unk>", 2),
        ("<s>", 3),
        ("</s>", 3),
        ("  ", 4),
        ("<old>", 4),
        ("<new>", 3)
    ]));
    assert!(
        entry.is_on("add_bos_token")
            && !entry.is_on("add_eos_token")
            && entry.is_on("add_space_prefix")
    );
    assert!(
        holds(&entry.file, &count("tokenizer.ggml.bos_token_id", 1))
            && !entry.warnings.contains("no way")
    );
}

#[cfg(feature = "model")]
#[test]
fn pieces_are_scored_by_their_merges_and_the_added_tokens_come_back() {
    let scene = Scene::copy_of(LLAMA);
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["▁", "a", "b", "c", "ab", "bc", "▁a"].map(String::from);
    let vocabulary =
        ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(bytes).chain(pieces);
    let special = |id, text| json!({"id": id, "content": text, "special": true, "normalized": false, "lstrip": false, "rstrip": false, "single_word": false});
    let around = |text| json!({"SpecialToken": {"id": text, "type_id": 0}});
    let tokenizer = json!({
        "added_tokens": [special(0, "<unk>"), special(1, "<s>"), special(2, "</s>")],
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [around("<s>"), {"Sequence": {"id": "A", "type_id": 0}}, around("</s>")],
            "pair": [],
            "special_tokens": {
                "<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]},
                "</s>": {"id": "</s>", "ids": [2], "tokens": ["</s>"]},
            },
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": true,
            "vocab": vocabulary.zip((0..).map(Value::from)).collect::<serde_json::Map<_, _>>(),
            "merges": [["b", "c"], ["▁", "a"], ["a", "b"]],
        },
    });
    scene.write("tokenizer.json", tokenizer.to_string());
    let file = written(&scene, Format::MXFP4);
    assert!(holds(&file, &key("tokenizer.ggml.add_eos_token", 7, &[1])));
    assert!(holds(&file, &[-2.0_f32, -0.0, -1.0].map(f32::to_le_bytes).concat()));
    Plan::dequantize_to_transformers(&opened(&scene), &scene.out, None).unwrap().run().unwrap();
    let ids = |folder| tokenizer_of(folder).encode("abc cab</s>é  a", true).unwrap();
    assert_eq!(ids(&scene.source).get_ids(), ids(&scene.out).get_ids());
}

#[test]
fn a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused_or_reported() {
    let scene = Scene::copy_of(LLAMA);
    edit_tokenizer(&scene, |tokenizer| tokenizer["normalizer"] = json!({"type": "NFC"}));
    let report = scene.quantize_to(scene.path("a.gguf"), Format::MXFP4).unwrap();
    assert!(report.warnings[0].contains("composed form"));
    edit_tokenizer(&scene, |tokenizer| tokenizer["normalizer"] = json!({"type": "Lowercase"}));
    assert_fails(
        scene.quantize_to(scene.path("b.gguf"), Format::MXFP4),
        &["tokenizer.json", "layout gguf cannot hold", "known kind"],
    );
}

fn restored(scene: &Scene) -> Value {
    Plan::dequantize_to_transformers(&opened(scene), &scene.out, None).unwrap().run().unwrap();
    serde_json::from_slice(&fs::read(scene.out.join("tokenizer_config.json")).unwrap()).unwrap()
}

#[test]
fn every_chat_template_goes_into_a_gguf_and_comes_back() {
    let scene = Scene::copy_of(LLAMA);
    let named = |name, text| json!({"name": name, "template": text});
    let listed = [named("default", "stale"), named("tool-use", "tools")];
    scene.write("tokenizer_config.json", json!({"chat_template": listed}).to_string());
    scene.write("chat_template.jinja", "plain");
    scene.write("additional_chat_templates/rag.jinja", "documents");
    let file = written(&scene, Format::MXFP4);
    for (name, template) in [("", "plain"), (".tool_use", "tools"), (".rag", "documents")] {
        assert!(holds(&file, &key(&format!("tokenizer.chat_template{name}"), 8, &text(template))));
    }
    let expected =
        [named("default", "plain"), named("rag", "documents"), named("tool_use", "tools")];
    assert_eq!(restored(&scene)["chat_template"], json!(expected));
}

#[test]
fn every_stop_token_has_a_key_or_a_warning() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("tokenizer_config.json", "{}");
    scene.edit_config("eos_token_id", json!([10, 40]));
    let generation = json!({"eos_token_id": [20, 10, 30], "stop_strings": ["User:"]});
    scene.write("generation_config.json", generation.to_string());
    let warnings = scene.quantize_to(scene.path("model.gguf"), Format::MXFP4).unwrap().warnings;
    assert!(warnings[0].contains("(40)") && warnings[1].contains("stop_strings"), "{warnings:?}");
    let file = fs::read(scene.path("model.gguf")).unwrap();
    for (part, id) in [("eos", 10), ("eot", 20), ("eom", 30)] {
        assert!(holds(&file, &count(&format!("tokenizer.ggml.{part}_token_id"), id)), "{part}");
    }
    restored(&scene);
    assert_eq!(config_of(&scene.out)["eos_token_id"], json!([10, 20, 30]));
}

#[cfg(feature = "model")]
#[test]
fn tokens_that_only_the_settings_add_are_matched_whole() {
    let scene = llama_with(&[dense("model.embed_tokens.weight", &[320, 64])]);
    scene.edit_config("vocab_size", json!(320));
    let free = tokenizer_of(&scene.source).get_vocab_size(true) as u32;
    let added = json!({free.to_string(): {"content": "<plan>", "special": false}});
    scene.write(
        "tokenizer_config.json",
        json!({"added_tokens_decoder": added, "pad_token": "<pad>"}).to_string(),
    );
    written(&scene, Format::MXFP4);
    Plan::dequantize_to_transformers(&opened(&scene), &scene.out, None).unwrap().run().unwrap();
    assert_eq!(
        tokenizer_of(&scene.out).encode("<pad><plan>", false).unwrap().get_ids(),
        [free + 1, free]
    );
}
