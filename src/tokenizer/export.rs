//! Rebuilds `tokenizer.json`, `tokenizer_config.json`, chat templates and `generation_config.json`
//! from GGUF metadata, so that transformers can load a model restored from GGUF.

use serde_json::{Map, Value, json};

use super::chat::SAMPLING;
use super::chat_templates::{DEFAULT_TEMPLATE, TEMPLATE_FILE};
use super::pre_tokenizer::{PRE_TOKENIZERS, PreTokenizer};
use super::{Kind, SPACE, SPECIAL_ROLES, STRIPPING_NAMES, UNSTRIPPED, merges_in_order};
use crate::checkpoint::discover::names::{
    GENERATION_FILE, TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE,
};
use crate::checkpoint::layout::{Model, TextFile};
use crate::error::{Result, error};
use crate::family::{Config, is_off};
use crate::warning::warning;

/// The metadata of a GGUF, with its vocabulary parsed.
struct Keys<'a> {
    all: &'a Config,
    /// Each token's text and kind, without the unused ones at the end.
    tokens: Vec<(&'a str, Kind)>,
}

/// Gives a model that was restored from a GGUF the files of its tokenizer.
pub(crate) fn export(model: &mut Model) {
    let Some((keys, config)) = model.restored_keys.take().zip(model.config.as_ref()) else {
        return;
    };
    match files(&keys, config) {
        Ok(files) => model.files = files,
        Err(cause) => model
            .warnings
            .push(warning!(TokenizerDiffers, "no tokenizer is written, because {cause}")),
    }
}

fn files(keys: &Config, config: &Config) -> Result<Vec<TextFile>> {
    let keys = Keys::new(keys);
    let tokenizer = keys.tokenizer()?;
    let mut settings = keys.settings();

    let mut files = vec![TextFile { name: TOKENIZER_FILE, text: format!("{tokenizer}\n") }];
    match keys.chat_templates()[..] {
        [] => {}
        [(DEFAULT_TEMPLATE, text)] => {
            files.push(TextFile { name: TEMPLATE_FILE, text: text.into() })
        }
        ref all => {
            let listed = all.iter().map(|(name, text)| json!({"name": name, "template": text}));
            settings["chat_template"] = listed.collect();
        }
    }
    files.push(TextFile { name: TOKENIZER_SETTINGS_FILE, text: format!("{settings:#}\n") });
    let sampling = SAMPLING.into_iter().filter(|(_, theirs)| keys.all.has(theirs));
    let mut generation: Value =
        sampling.map(|(key, gguf_key)| (key, keys.all.get(gguf_key).clone())).collect();
    if !is_off(&generation) {
        generation["do_sample"] = (generation["temperature"] != 0.0).into();
        for key in ["bos_token_id", "eos_token_id", "pad_token_id"] {
            generation[key] = config.get(key).clone();
        }
        files.push(TextFile { name: GENERATION_FILE, text: format!("{generation:#}\n") });
    }
    Ok(files)
}

impl<'a> Keys<'a> {
    fn new(all: &'a Config) -> Self {
        let kinds = all.get("tokenizer.ggml.token_type");
        let texts = all.get("tokenizer.ggml.tokens").as_array().into_iter().flatten().enumerate();
        let token = |(id, text): (usize, &'a Value)| {
            (text.as_str().unwrap_or_default(), Kind::from_code(kinds[id].as_i64().unwrap_or(0)))
        };
        let mut tokens: Vec<_> = texts.map(token).collect();
        while tokens.pop_if(|(_, kind)| *kind == Kind::Unused).is_some() {}
        Self { all, tokens }
    }

    fn tokenizer(&self) -> Result<Value> {
        let mut tokenizer = match self.get("model").as_str().unwrap_or("none") {
            "gpt2" => self.bytes()?,
            "llama" | "gemma4" => self.pieces(),
            other => return Err(error!(Unsupported, "its tokenizer, `{other}`, is not a BPE")),
        };
        tokenizer["version"] = "1.0".into();
        tokenizer["added_tokens"] = self.added_tokens();
        tokenizer["post_processor"] = self.template();
        tokenizer["model"]["type"] = "BPE".into();
        let ids = self.tokens.iter().zip(0..).map(|((text, _), id)| (text.to_string(), json!(id)));
        tokenizer["model"]["vocab"] = ids.collect::<Map<_, _>>().into();
        Ok(tokenizer)
    }

    /// A `tokenizer_config.json` that names the special tokens.
    fn settings(&self) -> Value {
        let mut settings = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
        for (ours, theirs) in SPECIAL_ROLES {
            self.special(theirs)
                .inspect(|&(_, text)| settings[format!("{ours}_token")] = text.into());
        }
        settings
    }

    fn get(&self, key: &str) -> &'a Value {
        self.all.get(&format!("tokenizer.ggml.{key}"))
    }

    fn special(&self, part: &str) -> Option<(usize, &'a str)> {
        let id = self.get(&format!("{part}_token_id")).as_u64()? as usize;
        self.tokens.get(id).map(|&(text, _)| (id, text))
    }

    /// The name and the text of each chat template.
    fn chat_templates(&self) -> Vec<(&'a str, &'a str)> {
        let template = |(key, text): (&'a String, &'a Value)| {
            let name = match key.strip_prefix("tokenizer.chat_template")? {
                "" => DEFAULT_TEMPLATE,
                rest => rest.strip_prefix('.')?,
            };
            Some((name, text.as_str()?))
        };
        self.all.as_json().as_object().into_iter().flatten().filter_map(template).collect()
    }

    fn pre_tokenizer(&self) -> Option<&'static PreTokenizer> {
        let name = self.get("pre").as_str()?;
        PRE_TOKENIZERS.iter().find(|pre_tokenizer| pre_tokenizer.names.contains(&name))
    }

    fn merges(&self) -> Option<Vec<[&'a str; 2]>> {
        let merges = self.get("merges").as_array().filter(|_| self.get("model") != "llama")?.iter();
        Some(merges.filter_map(|merge| Some(merge.as_str()?.split_once(' ')?.into())).collect())
    }

    fn bytes(&self) -> Result<Value> {
        let pre_tokenizer = self.pre_tokenizer().ok_or_else(|| {
            error!(
                Unsupported,
                "its pre-tokenizer, {}, is not one of {}",
                self.get("pre"),
                PreTokenizer::listed()
            )
        })?;

        Ok(json!({
            "normalizer": pre_tokenizer.composes.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizer.words.steps()},
            "decoder": {"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true},
            "model": {"ignore_merges": pre_tokenizer.ignores_merges, "merges": self.merges()},
        }))
    }

    fn pieces(&self) -> Value {
        let scores = self.get("scores");
        let score = |id: usize| scores[id].as_f64().unwrap_or(0.0);
        let mut ids: Vec<_> =
            (0..self.tokens.len()).filter(|&id| self.tokens[id].1 == Kind::Normal).collect();
        ids.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
        let texts: Vec<_> = ids.iter().map(|&id| self.tokens[id].0).collect();
        let merges = self.merges().unwrap_or_else(|| merges_in_order(&texts));

        let replace = |from: char, to: char| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(' ', SPACE)];
        let mut decoders =
            vec![replace(SPACE, ' '), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.get("add_space_prefix") != false {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let unknown = self.special("unknown").map(|(_, text)| text);
        json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"unk_token": unknown, "fuse_unk": true, "byte_fallback": true, "merges": merges},
        })
    }

    fn added_tokens(&self) -> Value {
        let strips =
            STRIPPING_NAMES.is_match(self.all.get("general.name").as_str().unwrap_or_default());
        let added = self.tokens.iter().enumerate();
        let added = added.filter(|(_, (_, kind))| {
            matches!(kind, Kind::Unknown | Kind::Control | Kind::UserDefined)
        });
        let describe = |(id, &(text, kind)): (usize, &(&str, Kind))| {
            json!({
                "id": id,
                "content": text,
                "special": kind != Kind::UserDefined,
                "lstrip": false,
                "rstrip": strips && !UNSTRIPPED.contains(&text),
                "single_word": false,
                "normalized": false,
            })
        };
        added.map(describe).collect()
    }

    fn template(&self) -> Value {
        // Unless told, llama.cpp adds BOS for the pre-tokenizers that ignore merges, but GLM's.
        let usually_adds = self.pre_tokenizer().map_or(self.get("model") == "llama", |pre| {
            pre.ignores_merges && self.get("pre") != "glm4"
        });
        let first = self
            .special("bos")
            .filter(|_| self.get("add_bos_token").as_bool().unwrap_or(usually_adds));
        let last = self.special("eos").filter(|_| self.get("add_eos_token") == true);
        let around = |text: &str| {
            let special = |(_, text)| json!({"SpecialToken": {"id": text, "type_id": 0}});
            let text = json!({"Sequence": {"id": text, "type_id": 0}});
            [first.map(special), Some(text), last.map(special)]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
        };
        let describe = |(id, text): (usize, &str)| {
            (text.to_owned(), json!({"id": text, "ids": [id], "tokens": [text]}))
        };
        let single = around("A");
        let pair = [around("A"), around("B")].concat();
        let specials: Map<_, _> = first.into_iter().chain(last).map(describe).collect();
        json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials})
    }
}
