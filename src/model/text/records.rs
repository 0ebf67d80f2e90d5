//! JSON Lines of documents and conversations, made into one text.

use serde::Deserialize;
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::chat::Template;
use super::with_line_feeds;
use crate::error::{Error, Result, ensure, error};
use crate::model::weights::Weights;

pub(super) struct Records(Vec<Record>);

/// Conversations stay unparsed, since few of them may be needed.
#[derive(Deserialize)]
#[serde(expecting = "an object with `text` or `messages`")]
struct Record {
    #[serde(default, deserialize_with = "empty_if_null")]
    text: Option<String>,
    messages: Option<Box<RawValue>>,
    tools: Option<Box<RawValue>>,
}

impl Records {
    /// Whether a text starts with a record, or with a list that does.
    pub fn start(text: &str) -> bool {
        let first = text.trim_start().strip_prefix('[').unwrap_or(text).trim_start();
        first.starts_with('{')
            && Record::deserialize(&mut Deserializer::from_str(first))
                .is_ok_and(|own| own.is_whole())
    }

    pub fn parse(text: &str) -> Result<Self> {
        let records = match text.trim_start().starts_with('[') {
            true => serde_json::from_str(text),
            false => Deserializer::from_str(text).into_iter().collect(),
        };
        let records: Vec<Record> = records
            .map_err(|cause| error!(InvalidFile, "is not the expected JSON Lines: {cause}"))?;
        for (record, number) in records.iter().zip(1_usize..) {
            ensure!(
                record.is_whole(),
                InvalidFile,
                "record {number} has no `text` or `messages`; to read the file as plain text, name it .txt"
            );
        }
        Ok(Self(records))
    }

    /// As many of the first as it takes to fill so many bytes, or else all.
    pub fn first(&self, bytes: usize, model: &Weights<'_>) -> Result<String> {
        self.join(0..self.0.len(), bytes, model)
    }

    /// At least `count` evenly spaced ones that fill so many bytes, or else all.
    pub fn spread(&self, mut count: usize, bytes: usize, model: &Weights<'_>) -> Result<String> {
        let all = self.0.len();
        loop {
            count = count.min(all);
            let chosen =
                (0..count).map(|index| (index as u64 * all as u64 / count as u64) as usize);
            let text = self.join(chosen, usize::MAX, model)?;
            if text.len() >= bytes || count == all {
                return Ok(text);
            }
            count *= 2;
        }
    }

    /// It stops once it has so many bytes.
    fn join(
        &self,
        chosen: impl Iterator<Item = usize>,
        bytes: usize,
        model: &Weights<'_>,
    ) -> Result<String> {
        let has_conversations = self.0.iter().any(|record| record.messages.is_some());
        let template = if has_conversations { Template::of(model)? } else { None };
        let mut joined = String::new();
        for index in chosen {
            let within = |error: Error| error.between(&format!("record {}: ", index + 1), "");
            joined += &with_line_feeds(&self.0[index].render(template.as_ref()).map_err(within)?);
            if joined.len() >= bytes {
                break;
            }
        }
        Ok(joined)
    }
}

impl Record {
    fn is_whole(&self) -> bool {
        self.text.is_some() || self.messages.is_some()
    }

    fn render(&self, template: Option<&Template>) -> Result<String> {
        if let Some((template, messages)) = template.zip(self.messages.as_deref()) {
            return template.render(messages, self.tools.as_deref());
        }
        let text = self.text.as_deref().unwrap_or_default();
        ensure!(
            self.messages.is_none() || !text.is_empty(),
            Unsupported,
            "has `messages`, but the model has no chat template; give it `text`"
        );
        Ok(format!("{text}\n\n"))
    }
}

/// Tables write an empty cell as null.
fn empty_if_null<'de, D: serde::Deserializer<'de>>(text: D) -> Result<Option<String>, D::Error> {
    Ok(Some(Option::deserialize(text)?.unwrap_or_default()))
}
