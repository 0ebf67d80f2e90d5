//! Reads SentencePiece's `tokenizer.model` (protobuf) for conversion to GGUF.

use std::path::Path;

use prost::Message;

use super::{Algorithm, Kind, SPACE, Token, Vocabulary};
use crate::checkpoint::discover::json::{read_bytes, read_config};
use crate::checkpoint::discover::names::MAX_TOKENIZER;
use crate::error::{Result, ensure, error};
use crate::family::Config;

/// The trainer's `model_type` code for BPE, the only one that llama.cpp applies to these pieces.
const BPE: i32 = 2;

#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<PieceProto>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct PieceProto {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    algorithm: i32,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    replacements: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    squeezes_spaces: Option<bool>,
}

pub(super) fn read(path: &Path, settings: &Config) -> Result<Vocabulary> {
    let model = ModelProto::decode(&*read_bytes(path, MAX_TOKENIZER)?)
        .map_err(|cause| error!(InvalidFile, "is not a SentencePiece model: {cause}"))?;
    ensure!(
        model.trainer.algorithm == BPE && model.trainer.byte_fallback,
        Unsupported,
        "is not a BPE model that falls back on bytes, as llama.cpp needs"
    );
    let mut differences = Vec::new();
    if !model.normalizer.replacements.is_empty() || model.normalizer.squeezes_spaces() {
        differences.push("text that needs normalizing, such as runs of spaces,");
    }
    let mut tokens: Vec<_> = model.pieces.into_iter().map(token_of).enumerate().collect();
    tokens.extend(added_tokens(path, settings)?);

    let id_of = |part: &str, usual: &str| {
        let named = settings.special_token(part).unwrap_or(usual);
        tokens.iter().find(|(_, token)| token.text == named).map(|(id, _)| *id)
    };
    Ok(Vocabulary {
        first: id_of("bos", "<s>").filter(|_| settings.get("add_bos_token") != false),
        last: id_of("eos", "</s>").filter(|_| settings.get("add_eos_token") == true),
        tokens,
        algorithm: Algorithm::Pieces { adds_space: model.normalizer.adds_space() },
        strips_after_specials: false,
        differences,
    })
}

fn token_of(PieceProto { text, score, kind }: PieceProto) -> Token {
    match Kind::from_code(kind.into()) {
        // llama.cpp looks for these before it replaces spaces.
        Kind::UserDefined => {
            Token { text: text.replace(SPACE, " "), kind: Kind::UserDefined, score }
        }
        kind => Token { text, kind, score },
    }
}

/// The tokens that transformers keeps beside the model: in an older file, and in its settings.
fn added_tokens(path: &Path, settings: &Config) -> Result<Vec<(usize, Token)>> {
    let token = |text: &str, kind| Token { text: text.replace(SPACE, " "), kind, score: f32::MIN };
    let listed = read_config(&path.with_file_name("added_tokens.json"))?.unwrap_or_default();
    let listed = listed
        .entries()
        .filter_map(|(text, id)| Some((id.as_u64()? as usize, token(text, Kind::UserDefined))));
    let described = settings.get("added_tokens_decoder").as_object().into_iter().flatten();
    let described = described.filter_map(|(id, added)| {
        let kind = if added["special"] == true { Kind::Control } else { Kind::UserDefined };
        Some((id.parse().ok()?, token(added["content"].as_str()?, kind)))
    });
    Ok(listed.chain(described).collect())
}
